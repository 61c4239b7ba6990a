// SPDX-License-Identifier: GPL-2.0
/* A PF's operations on its VFs. The personality has the last word on each. */
#include <linux/if_vlan.h>
#include "vfrdma.h"

static bool no_vf_config;
module_param(no_vf_config, bool, 0644);
MODULE_PARM_DESC(no_vf_config, "The PFs fail to report their VFs, which rtnl_fill_vfinfo then leaves out");

/* NULL if there is no such VF, which the functions below take as an error. */
struct function *vf_of(struct function *pf, int index)
{
	return index >= 0 && index < min(pci_num_vf(pf->pci), MAX_VFS) ? pf + 1 + index : NULL;
}

int report_vf(struct function *vf, struct ifla_vf_info *info)
{
	if (!vf)
		return -EINVAL;
	if (no_vf_config)
		return -EIO;
	info->vf = vf->index;
	memcpy(info->mac, vf->settings.mac, ETH_ALEN);
	info->vlan = vf->settings.vlan;
	info->qos = vf->settings.qos;
	info->spoofchk = vf->settings.spoofchk;
	info->trusted = vf->settings.trusted;
	info->linkstate = vf->settings.link_state;
	info->min_tx_rate = vf->settings.min_rate;
	info->max_tx_rate = vf->settings.max_rate;
	return personality->report ? personality->report(vf, info) : 0;
}

int get_vf_config(struct net_device *pf, int index, struct ifla_vf_info *info)
{
	return report_vf(vf_of(function_of(pf), index), info);
}

static struct settings settings_of(struct function *vf)
{
	return vf ? vf->settings : (struct settings){};
}

static int change(struct function *vf, enum setting setting, struct settings *wanted)
{
	int error;

	if (!vf)
		return -EINVAL;
	error = personality->admit ? personality->admit(vf, setting, wanted) : 0;
	if (error)
		return error;
	vf->settings = *wanted;
	if (setting == SET_LINK_STATE)
		vf->vport_state = wanted->link_state;
	refresh();
	return 0;
}

int set_vf_mac(struct net_device *pf, int index, u8 *mac)
{
	struct function *vf = vf_of(function_of(pf), index);
	struct settings wanted = settings_of(vf);

	if (is_multicast_ether_addr(mac))
		return -EINVAL;
	ether_addr_copy(wanted.mac, mac);
	return change(vf, SET_MAC, &wanted);
}

int set_vf_vlan(struct net_device *pf, int index, u16 vlan, u8 qos, __be16 proto)
{
	struct function *vf = vf_of(function_of(pf), index);
	struct settings wanted = settings_of(vf);

	if (vlan >= VLAN_N_VID || qos > 7)
		return -EINVAL;
	if (!eth_type_vlan(proto))
		return -EPROTONOSUPPORT;
	if (READ_ONCE(fault) == IGNORES_VLAN)
		return 0;
	wanted.vlan = vlan;
	wanted.qos = qos;
	wanted.vlan_proto = proto;
	return change(vf, SET_VLAN, &wanted);
}

int set_vf_rate(struct net_device *pf, int index, int min, int max)
{
	struct function *vf = vf_of(function_of(pf), index);
	struct settings wanted = settings_of(vf);

	wanted.min_rate = min;
	wanted.max_rate = max;
	return change(vf, SET_RATE, &wanted);
}

int set_vf_spoofchk(struct net_device *pf, int index, bool on)
{
	struct function *vf = vf_of(function_of(pf), index);
	struct settings wanted = settings_of(vf);

	wanted.spoofchk = on;
	return change(vf, SET_SPOOFCHK, &wanted);
}

int set_vf_trust(struct net_device *pf, int index, bool on)
{
	struct function *vf = vf_of(function_of(pf), index);
	struct settings wanted = settings_of(vf);

	wanted.trusted = on;
	return change(vf, SET_TRUST, &wanted);
}

int change_link_state(struct function *vf, int state)
{
	struct settings wanted = settings_of(vf);

	if (state < 0 || state >= __IFLA_VF_LINK_STATE_MAX)
		return -EINVAL;
	wanted.link_state = state;
	return change(vf, SET_LINK_STATE, &wanted);
}

int set_vf_link_state(struct net_device *pf, int index, int state)
{
	return change_link_state(vf_of(function_of(pf), index), state);
}

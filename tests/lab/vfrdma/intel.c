// SPDX-License-Identifier: GPL-2.0
/* Intel's E810: ice and irdma on the PF, and iavf, which has no RDMA device, on the VFs. */
#include <linux/delay.h>
#include "vfrdma.h"

/* How long ice_wait_on_vf_reset and iavf_set_mac wait. */
#define PF_TIMEOUT_MS 800
#define VF_TIMEOUT_MS 2500

static unsigned int reset_ms = 300;
module_param(reset_ms, uint, 0644);
MODULE_PARM_DESC(reset_ms, "intel: how long a VF's reset lasts");

static int bind(struct function *function)
{
	int error = ethernet_add(function, function->settings.own_mac);

	return error || is_vf(function) ? error : roce_add(function, eui64_of(bound_link(function)));
}

/* ice_initialize_vf_entry */
static void create_vf(struct function *vf)
{
	vf->settings = (struct settings){ .spoofchk = true };
}

static unsigned int reset_left_ms(const struct function *vf)
{
	long left = vf->reset_end - jiffies;

	return vf->resetting && left > 0 ? jiffies_to_msecs(left) : 0;
}

/* iavf_virtchnl_completion: after a reset the link takes the address that the PF has for it, with no rebind. */
static void refresh_function(struct function *function)
{
	if (reset_left_ms(function)) {
		refresh_at(function->reset_end);
	} else if (function->resetting) {
		function->resetting = false;
		if (!is_zero_ether_addr(function->settings.own_mac))
			eth_hw_addr_set(rtnl_dereference(function->link), function->settings.own_mac);
	}
	ethernet_refresh(function);
}

/* __ice_set_vf_mac, ice_set_vf_port_vlan, ice_set_vf_trust: a change resets the VF, and the same value does not. */
static bool needs_reset(const struct settings *old, enum setting setting, const struct settings *new)
{
	if (setting == SET_MAC)
		return !ether_addr_equal(old->own_mac, new->mac);
	return old->vlan != new->vlan || old->qos != new->qos || old->vlan_proto != new->vlan_proto ||
	       old->trusted != new->trusted;
}

static int admit(struct function *vf, enum setting setting, struct settings *wanted)
{
	bool resets = needs_reset(&vf->settings, setting, wanted);

	/* __ice_set_vf_mac: the address that the VF has already is no change, and does not become an admin MAC. */
	if (setting == SET_MAC && !resets) {
		*wanted = vf->settings;
		return 0;
	}
	/* ice_check_vf_ready_for_cfg. The real one first waits for PF_TIMEOUT_MS, which would hide a short reset. */
	if (reset_left_ms(vf))
		return -EBUSY;
	/* ice_min_tx_rate_oversubscribed */
	if (wanted->min_rate > SPEED_MBPS)
		return -EINVAL;
	if (setting == SET_MAC)
		ether_addr_copy(wanted->own_mac, wanted->mac);
	if (resets) {
		vf->resetting = true;
		vf->reset_end = jiffies + msecs_to_jiffies(reset_ms);
	}
	return 0;
}

/* ice_get_vf_cfg: it gives the address that the VF uses, and fails in a reset that outlasts its wait. */
static int report(struct function *vf, struct ifla_vf_info *info)
{
	memcpy(info->mac, vf->settings.own_mac, ETH_ALEN);
	if (vf->settings.vlan || vf->settings.qos)
		info->vlan_proto = vf->settings.vlan_proto;
	return reset_left_ms(vf) > PF_TIMEOUT_MS ? -EBUSY : 0;
}

/* iavf_open: it refuses until the reset is over, and then tells the PF its address. */
static int open_vf(struct function *vf, struct net_device *link)
{
	if (reset_left_ms(vf))
		return -EBUSY;
	refresh_function(vf);
	ether_addr_copy(vf->settings.own_mac, link->dev_addr);
	return 0;
}

/* iavf_set_mac waits for the PF's answer, and ice_can_vf_change_mac holds an untrusted VF to its admin MAC. */
static int admit_own_mac(struct function *vf, const u8 *mac)
{
	struct settings *settings = &vf->settings;

	if (reset_left_ms(vf))
		msleep(min(reset_left_ms(vf), VF_TIMEOUT_MS));
	if (reset_left_ms(vf))
		return -EAGAIN;
	refresh_function(vf);
	if (!is_zero_ether_addr(settings->mac) && !settings->trusted && !ether_addr_equal(mac, settings->own_mac))
		return -EACCES;
	ether_addr_copy(settings->own_mac, mac);
	return 0;
}

const struct personality intel = {
	.name = "intel",
	.pf_driver = "ice",
	.vf_driver = "iavf",
	.rdma_name = "irdma%d",
	.bind = bind,
	.unbind = ethernet_unbind,
	.refresh = refresh_function,
	.create_vf = create_vf,
	.admit = admit,
	.report = report,
	.open_vf = open_vf,
	.admit_own_mac = admit_own_mac,
};

// SPDX-License-Identifier: GPL-2.0
/*
 * ConnectX on Ethernet: the legacy eswitch (`mlx5`), `switchdev`, and the host of a BlueField (`dpu`).
 *
 * A bond of the PFs does nothing for their VFs in legacy mode, since mlx5_lag_check_prereq allows VF LAG only in
 * switchdev mode. There, a VF's carrier is its representor's, and its frames reach the bond through the bridge.
 */
#include <linux/unaligned.h>
#include "vfrdma.h"

/* mlx5e_set_netdev_dev_addr, init_node_data: the MAC and the GUID are read from firmware only here. */
static int bind(struct function *function)
{
	u64 guid = is_vf(function) ? function->settings.node_guid : guid_of_mac(factory_mac(function->port));

	return ethernet_add(function, function->settings.mac) ?: roce_add(function, guid);
}

static int admit_legacy(struct function *vf, enum setting setting, struct settings *wanted)
{
	/* mlx5_esw_set_vport_mac_locked: a zero MAC too gives a GUID, which is not zero. */
	if (setting == SET_MAC)
		wanted->node_guid = guid_of_mac(ether_addr_to_u64(wanted->mac));
	/* mlx5e_set_vf_vlan */
	if (setting == SET_VLAN && wanted->vlan_proto != htons(ETH_P_8021Q))
		return -EPROTONOSUPPORT;
	return 0;
}

/* mlx5_eswitch_set_vport_vlan: outside legacy mode VLAN 0 succeeds, and its priority is dropped. */
static int admit_no_vlan(struct settings *wanted, int refusal)
{
	wanted->qos = 0;
	return wanted->vlan ? refusal : 0;
}

/* mlx5_eswitch_set_vport_spoofchk, mlx5_eswitch_set_vport_trust, mlx5e_set_vf_link_state: refused for any value. */
static int admit_switchdev(struct function *vf, enum setting setting, struct settings *wanted)
{
	int error = admit_legacy(vf, setting, wanted);

	if (error || setting == SET_MAC || setting == SET_RATE)
		return error;
	return setting == SET_VLAN ? admit_no_vlan(wanted, -EOPNOTSUPP) : -EOPNOTSUPP;
}

/* mlx5_esw_allowed guards every setting but the MAC, for any value. */
static int admit_dpu(struct function *vf, enum setting setting, struct settings *wanted)
{
	int error = admit_legacy(vf, setting, wanted);

	if (error || setting == SET_MAC)
		return error;
	return setting == SET_VLAN ? admit_no_vlan(wanted, -EPERM) : -EPERM;
}

/* mlx5_eswitch_get_vport_config clears the defaults that rtnl_fill_vfinfo put there. */
static int report(struct function *vf, struct ifla_vf_info *info)
{
	info->vlan_proto = 0;
	info->rss_query_en = 0;
	return 0;
}

/* esw_acl_ingress_lgcy_setup: the admin MAC, even a zero one. */
static const u8 *admin_mac(struct function *vf)
{
	return vf->settings.mac;
}

/*
 * esw_offloads_enable disables the VFs that exist when the mode is set, which here are the first ones. Those made
 * later keep the `auto` of mlx5_eswitch_clear_vf_vports_info, and follow the uplink until their representor is used.
 */
static void create_switchdev_vf(struct function *vf)
{
	vf->settings = (struct settings){
		.link_state = vf->port->had_vfs ? IFLA_VF_LINK_STATE_AUTO : IFLA_VF_LINK_STATE_DISABLE,
	};
}

/* mlx5e_devlink_port_register: a PF has a port name in every mode. */
static int port_name(struct net_device *pf, char *name, size_t size)
{
	return snprintf(name, size, "p%d", function_of(pf)->port->index) < size ? 0 : -EINVAL;
}

/* mlx5e_devlink_port_register: an eswitch's manager has its card's ID, in legacy mode too. The PFs are one card's. */
static int switch_id(struct net_device *link, struct netdev_phys_item_id *id)
{
	put_unaligned_le64(guid_of_mac(factory_mac(ports)), id->id);
	id->id_len = sizeof(u64);
	return 0;
}

#define CONNECTX \
	.pf_driver = "mlx5_core", .rdma_name = "mlx5_%d", .bind = bind, .unbind = ethernet_unbind, \
	.refresh = ethernet_refresh, .report = report, .true_source = admin_mac, .port_name = port_name

const struct personality mlx5 = {
	CONNECTX,
	.name = "mlx5",
	.admit = admit_legacy,
	.switch_id = switch_id,
};

const struct personality switchdev = {
	CONNECTX,
	.name = "switchdev",
	.representors = true,
	.create_vf = create_switchdev_vf,
	.admit = admit_switchdev,
	.switch_id = switch_id,
};

const struct personality dpu = {
	CONNECTX,
	.name = "dpu",
	.admit = admit_dpu,
};

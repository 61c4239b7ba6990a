// SPDX-License-Identifier: GPL-2.0
/* The Ethernet links of PFs and VFs. */
#include <linux/ethtool.h>
#include "vfrdma.h"

#define MAX_MTU 9216

static int open_link(struct net_device *link)
{
	struct function *function = function_of(link);
	int error = is_vf(function) && personality->open_vf ? personality->open_vf(function, link) : 0;

	if (!error)
		refresh();
	return error;
}

static int stop_link(struct net_device *link)
{
	refresh();
	return 0;
}

static int set_own_mac(struct net_device *link, void *address)
{
	struct function *function = function_of(link);
	int error = eth_prepare_mac_addr_change(link, address);

	if (!error && is_vf(function) && personality->admit_own_mac)
		error = personality->admit_own_mac(function, ((struct sockaddr *)address)->sa_data);
	if (!error)
		eth_commit_mac_addr_change(link, address);
	return error;
}

static int get_port_name(struct net_device *link, char *name, size_t size)
{
	return personality->port_name ? personality->port_name(link, name, size) : -EOPNOTSUPP;
}

static int get_switch_id(struct net_device *link, struct netdev_phys_item_id *id)
{
	return personality->switch_id ? personality->switch_id(link, id) : -EOPNOTSUPP;
}

static const struct net_device_ops vf_ops = {
	.ndo_open = open_link,
	.ndo_stop = stop_link,
	.ndo_start_xmit = send_frame,
	.ndo_set_mac_address = set_own_mac,
};

static const struct net_device_ops pf_ops = {
	.ndo_open = open_link,
	.ndo_stop = stop_link,
	.ndo_start_xmit = send_frame,
	.ndo_set_mac_address = set_own_mac,
	.ndo_get_phys_port_name = get_port_name,
	.ndo_get_port_parent_id = get_switch_id,
	.ndo_get_vf_config = get_vf_config,
	.ndo_set_vf_mac = set_vf_mac,
	.ndo_set_vf_vlan = set_vf_vlan,
	.ndo_set_vf_rate = set_vf_rate,
	.ndo_set_vf_spoofchk = set_vf_spoofchk,
	.ndo_set_vf_trust = set_vf_trust,
	.ndo_set_vf_link_state = set_vf_link_state,
};

static void get_driver(struct net_device *link, struct ethtool_drvinfo *info)
{
	struct device *device = link->dev.parent ?: &function_of(link)->pci->dev;

	strscpy(info->fw_version, FIRMWARE);
	strscpy(info->bus_info, dev_name(device));
	strscpy(info->driver, personality->infiniband ? "ib_ipoib" : dev_driver_string(device));
}

static int get_speed(struct net_device *link, struct ethtool_link_ksettings *settings)
{
	settings->base.speed = netif_carrier_ok(link) ? SPEED_MBPS : SPEED_UNKNOWN;
	settings->base.duplex = netif_carrier_ok(link) ? DUPLEX_FULL : DUPLEX_UNKNOWN;
	return 0;
}

const struct ethtool_ops link_ethtool_ops = {
	.get_drvinfo = get_driver,
	.get_link = ethtool_op_get_link,
	.get_link_ksettings = get_speed,
};

struct net_device *ethernet_alloc(struct function *function, struct pci_dev *parent, const struct net_device_ops *ops)
{
	struct net_device *link = alloc_etherdev(sizeof(function));

	if (!link)
		return NULL;
	*(struct function **)netdev_priv(link) = function;
	SET_NETDEV_DEV(link, &parent->dev);
	link->netdev_ops = ops;
	link->ethtool_ops = &link_ethtool_ops;
	link->priv_flags |= IFF_LIVE_ADDR_CHANGE;
	link->priv_flags &= ~IFF_TX_SKB_SHARING;
	link->max_mtu = MAX_MTU;
	return link;
}

/* Registers a link and stores it in `*stored`, or frees it. */
int publish_link(struct net_device *link, struct net_device __rcu **stored)
{
	int error;

	link->needs_free_netdev = true;
	netif_carrier_off(link);
	rtnl_lock();
	error = register_netdevice(link);
	if (error)
		free_netdev(link);
	else
		rcu_assign_pointer(*stored, link);
	rtnl_unlock();
	return error;
}

/* Removes the link in `*stored`, if there is one, from whichever namespace it is in. */
void remove_link(struct net_device __rcu **stored)
{
	struct net_device *link;

	rtnl_lock();
	link = rcu_replace_pointer_rtnl(*stored, NULL);
	if (link) {
		/* No frame may still be on its way to the link when its backlog is flushed. */
		synchronize_net();
		unregister_netdevice(link);
	}
	rtnl_unlock();
}

/* mlx5e_set_netdev_dev_addr, bnxt_init_mac_addr, iavf_init_config_adapter: a VF given no address makes one up. */
int ethernet_add(struct function *function, const u8 *vf_mac)
{
	struct net_device *link = ethernet_alloc(function, function->pci, is_vf(function) ? &vf_ops : &pf_ops);
	u8 mac[ETH_ALEN] __aligned(2);

	if (!link)
		return -ENOMEM;
	if (is_vf(function))
		ether_addr_copy(mac, vf_mac);
	else
		u64_to_ether_addr(factory_mac(function->port), mac);
	if (is_zero_ether_addr(mac))
		eth_hw_addr_random(link);
	else
		eth_hw_addr_set(link, mac);
	if (!is_vf(function))
		link->dcbnl_ops = &pf_dcb_ops;
	/* mlx5e_fix_features: an uplink stays with its representors. */
	link->netns_immutable = personality->representors && !is_vf(function);
	return publish_link(link, &function->link);
}

int roce_add(struct function *function, u64 node_guid)
{
	function->rdma = rdma_add(function->pci, function, bound_link(function), node_guid);
	return function->rdma ? 0 : -ENOMEM;
}

/* The RDMA device holds the link, so it goes first. */
void ethernet_unbind(struct function *function)
{
	rdma_remove(function->rdma);
	function->rdma = NULL;
	remove_link(&function->link);
}

static bool has_signal(struct function *function)
{
	struct net_device *pf = rtnl_dereference(pf_of(function)->link);

	if (is_vf(function) && function->vport_state != IFLA_VF_LINK_STATE_AUTO)
		return function->vport_state == IFLA_VF_LINK_STATE_ENABLE;
	/* mlx5e_modify_admin_state: the port goes down with the PF's link. */
	return pf && netif_running(pf) && is_plugged(function->port);
}

void ethernet_refresh(struct function *function)
{
	struct net_device *link = rtnl_dereference(function->link);

	set_carrier(link, netif_running(link) && !function->resetting && has_signal(function));
}

/* addrconf_addr_eui48, by which bnxt_re and irdma make their node GUIDs. */
u64 eui64_of(const struct net_device *link)
{
	return guid_of_mac(ether_addr_to_u64(link->dev_addr)) ^ BIT_ULL(57);
}

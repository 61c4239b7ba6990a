// SPDX-License-Identifier: GPL-2.0
/* A VF's representor in switchdev mode: the switch's end of the VF's cable. */
#include "vfrdma.h"

/* mlx5e_rep_open, mlx5e_rep_close: they force the VF's state, whatever the uplink's, and the PF does not report it. */
static int follow_representor(struct net_device *representor)
{
	bool up = netif_running(representor);

	function_of(representor)->vport_state = up ? IFLA_VF_LINK_STATE_ENABLE : IFLA_VF_LINK_STATE_DISABLE;
	set_carrier(representor, up);
	refresh();
	return 0;
}

static netdev_tx_t send_to_vf(struct sk_buff *frame, struct net_device *representor)
{
	DEV_STATS_INC(representor, tx_packets);
	DEV_STATS_ADD(representor, tx_bytes, frame->len);
	rcu_read_lock();
	if (frame->len >= ETH_HLEN)
		receive_frame(rcu_dereference(function_of(representor)->link), frame, false);
	rcu_read_unlock();
	dev_consume_skb_any(frame);
	return NETDEV_TX_OK;
}

/* __devlink_port_phys_port_name_get */
static int get_port_name(struct net_device *representor, char *name, size_t size)
{
	struct function *vf = function_of(representor);

	return snprintf(name, size, "pf%dvf%d", vf->port->index, vf->index) < size ? 0 : -EINVAL;
}

static int get_switch_id(struct net_device *representor, struct netdev_phys_item_id *id)
{
	return personality->switch_id(representor, id);
}

static const struct net_device_ops representor_ops = {
	.ndo_open = follow_representor,
	.ndo_stop = follow_representor,
	.ndo_start_xmit = send_to_vf,
	.ndo_get_phys_port_name = get_port_name,
	.ndo_get_port_parent_id = get_switch_id,
};

/* mlx5e_build_rep_netdev: the link is under the PF, has a random address, and cannot change namespace. */
int representor_add(struct function *vf)
{
	struct net_device *representor = ethernet_alloc(vf, pf_of(vf)->pci, &representor_ops);

	if (!representor)
		return -ENOMEM;
	eth_hw_addr_random(representor);
	representor->netns_immutable = true;
	return publish_link(representor, &vf->representor);
}

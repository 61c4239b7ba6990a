// SPDX-License-Identifier: GPL-2.0
/* The cables, and the Ethernet switch that joins every PF and VF. */
#include <linux/if_vlan.h>
#include "vfrdma.h"

static unsigned int unplugged;

bool is_plugged(const struct port *port)
{
	return !(READ_ONCE(unplugged) & BIT(port->index));
}

/* Call after a change to anything that a carrier depends on. */
void refresh(void)
{
	struct function *function;
	struct port *port;

	ASSERT_RTNL();
	for_each_function(port, function)
		if (rtnl_dereference(function->link))
			personality->refresh(function);
	announce_port_states();
}

static void refresh_unlocked(struct work_struct *work)
{
	rtnl_lock();
	refresh();
	rtnl_unlock();
}

static DECLARE_DELAYED_WORK(next_refresh, refresh_unlocked);

/* Only the earliest time is kept, so each refresh asks again for any that is still to come. */
void refresh_at(unsigned long time)
{
	static unsigned long earliest;

	ASSERT_RTNL();
	if (delayed_work_pending(&next_refresh) && time_before_eq(earliest, time))
		return;
	earliest = time;
	mod_delayed_work(system_wq, &next_refresh, max_t(long, time - jiffies, 0));
}

void stop_refreshing(void)
{
	cancel_delayed_work_sync(&next_refresh);
}

static int set_uint_and_refresh(const char *value, const struct kernel_param *parameter)
{
	int error = param_set_uint(value, parameter);

	refresh_unlocked(NULL);
	return error;
}

static int set_bool_and_refresh(const char *value, const struct kernel_param *parameter)
{
	int error = param_set_bool(value, parameter);

	refresh_unlocked(NULL);
	return error;
}

const struct kernel_param_ops refreshing_bool = { .set = set_bool_and_refresh, .get = param_get_bool };

module_param_call(unplugged, set_uint_and_refresh, param_get_uint, &unplugged, 0644);
MODULE_PARM_DESC(unplugged, "A bit for each PF whose cable is pulled: 1 for the first");

void set_carrier(struct net_device *link, bool on)
{
	if (on)
		netif_carrier_on(link);
	else
		netif_carrier_off(link);
}

static bool is_live(const struct net_device *link)
{
	return link && netif_running(link) && netif_carrier_ok(link);
}

/* Hands a copy of a frame to a link. The copy is new, so nothing of the sender's socket or namespace comes along. */
void receive_frame(struct net_device *link, const struct sk_buff *frame, bool untag)
{
	unsigned int addresses = 2 * ETH_ALEN, rest = addresses + (untag ? VLAN_HLEN : 0);
	struct sk_buff *copy;

	if (!is_live(link) || frame->len > READ_ONCE(link->mtu) + VLAN_ETH_HLEN)
		return;
	copy = netdev_alloc_skb_ip_align(link, frame->len);
	if (!copy)
		return;
	skb_put_data(copy, frame->data, addresses);
	skb_put_data(copy, frame->data + rest, frame->len - rest);
	DEV_STATS_INC(link, rx_packets);
	DEV_STATS_ADD(link, rx_bytes, copy->len);
	copy->protocol = eth_type_trans(copy, link);
	netif_rx(copy);
}

static bool is_in_vlan(const struct sk_buff *frame, const struct settings *settings)
{
	const struct vlan_ethhdr *header = (void *)frame->data;

	return frame->len >= VLAN_ETH_HLEN && header->h_vlan_proto == settings->vlan_proto &&
	       (ntohs(header->h_vlan_TCI) & VLAN_VID_MASK) == settings->vlan;
}

static void offer(struct function *function, const struct sk_buff *frame)
{
	struct net_device *link = rcu_dereference(function->link);
	bool untag = READ_ONCE(function->settings.vlan);
	const u8 *destination = frame->data;

	/* esw_acl_egress_lgcy_setup: a VF with a VLAN gets that VLAN's frames alone. */
	if (!link || (untag && !is_in_vlan(frame, &function->settings)))
		return;
	if (destination[0] & 1 || !memcmp(destination, link->dev_addr, ETH_ALEN) || link->flags & IFF_PROMISC)
		receive_frame(link, frame, untag);
}

static bool has_uplink(const struct port *port)
{
	return is_live(rcu_dereference(port->functions[0].link));
}

static void switch_frame(struct function *sender, const struct sk_buff *frame)
{
	struct function *function;
	struct port *port;

	for_each_function(port, function) {
		if (function == sender || (personality->representors && is_vf(function)))
			continue;
		if (port == sender->port || (has_uplink(port) && has_uplink(sender->port)))
			offer(function, frame);
	}
}

static bool may_send(struct function *vf, const struct net_device *link, const struct sk_buff *frame)
{
	const u8 *source = personality->true_source ? personality->true_source(vf) : link->dev_addr;

	if (READ_ONCE(fault) == DROPS_FRAMES)
		return false;
	return !vf->settings.spoofchk || !memcmp(frame->data + ETH_ALEN, source, ETH_ALEN);
}

/* The links offer no offloads, so a frame is linear and has its checksums and tags in place. */
netdev_tx_t send_frame(struct sk_buff *frame, struct net_device *link)
{
	struct function *sender = function_of(link);
	const struct settings *settings = &sender->settings;

	DEV_STATS_INC(link, tx_packets);
	DEV_STATS_ADD(link, tx_bytes, frame->len);
	if (frame->len < ETH_HLEN || (is_vf(sender) && !may_send(sender, link, frame)))
		goto done;
	if (settings->vlan || settings->qos)
		frame = vlan_insert_tag(frame, settings->vlan_proto, settings->vlan | settings->qos << VLAN_PRIO_SHIFT);
	if (!frame)
		return NETDEV_TX_OK;
	rcu_read_lock();
	/* esw_create_offloads_fdb_tables: with no rule offloaded, a VF's frames all miss, and go to its representor. */
	if (personality->representors && is_vf(sender))
		receive_frame(rcu_dereference(sender->representor), frame, false);
	else
		switch_frame(sender, frame);
	rcu_read_unlock();
done:
	dev_consume_skb_any(frame);
	return NETDEV_TX_OK;
}

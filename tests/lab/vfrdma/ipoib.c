// SPDX-License-Identifier: GPL-2.0
/*
 * IPoIB links in datagram mode, unless `kernel_ipoib` leaves them to ib_ipoib. As there, they belong to a client of the
 * RDMA device, which the core removes and adds again whenever the device changes namespace.
 */
#include <linux/if_arp.h>
#include <linux/if_infiniband.h>
#include <linux/unaligned.h>
#include <net/rtnetlink.h>
#include "vfrdma.h"

#define PORT_MTU 4092
#define CHILD_PKEY 0x8001

static bool child_link;
module_param(child_link, bool, 0444);
MODULE_PARM_DESC(child_link, "infiniband: the first PF also has the link ib0.8001");

struct ipoib {
	struct function *function;
	/* NULL unless this is a child link. */
	struct net_device *parent;
	u16 pkey;
	unsigned int admin_mtu, group_mtu;
	bool joining;
	unsigned long join_end;
};

/* An address is flags and a queue pair's number in 4 bytes, then a GID. A group's has the partition's key in it. */
enum { GID_AT = 4, PKEY_AT = 8, GUID_AT = 12 };

/* ipoib_hard_header: the destination goes before the four bytes that are sent. */
struct header {
	u8 destination[INFINIBAND_ALEN];
	__be16 protocol;
	u16 reserved;
} __packed;

static struct ipoib *ipoib_of(const struct net_device *link)
{
	return netdev_priv(link);
}

static int create_header(struct sk_buff *packet, struct net_device *link, unsigned short protocol,
			 const void *destination, const void *source, unsigned int length)
{
	struct header *header = skb_push(packet, sizeof(*header));

	*header = (struct header){ .protocol = htons(protocol) };
	if (destination)
		memcpy(header->destination, destination, INFINIBAND_ALEN);
	return sizeof(*header);
}

/* Like ipoib_header_ops it has no `parse`, so a capture does not learn who sent a packet. */
static const struct header_ops header_ops = { .create = create_header };

/* ipoib_ib_handle_rx_wc */
static void offer(struct net_device *link, const struct sk_buff *packet, const struct net_device *sender)
{
	const struct header *header = (void *)packet->data;
	const u8 *destination = header->destination;
	bool group = destination[GID_AT] == 0xff;
	struct sk_buff *copy;

	if (!link || link == sender || !netif_carrier_ok(link) || ipoib_of(link)->pkey != ipoib_of(sender)->pkey)
		return;
	if (!group && memcmp(destination + 1, link->dev_addr + 1, INFINIBAND_ALEN - 1))
		return;
	copy = netdev_alloc_skb(link, packet->len);
	if (!copy)
		return;
	memset(skb_put_data(copy, packet->data, packet->len), 0, INFINIBAND_ALEN);
	skb_reset_mac_header(copy);
	skb_pull(copy, sizeof(*header));
	copy->protocol = header->protocol;
	if (group && memcmp(destination + GUID_AT, link->broadcast + GUID_AT, sizeof(u64)))
		copy->pkt_type = PACKET_MULTICAST;
	else if (group)
		copy->pkt_type = PACKET_BROADCAST;
	DEV_STATS_INC(link, rx_packets);
	DEV_STATS_ADD(link, rx_bytes, copy->len);
	netif_rx(copy);
}

/* ipoib_start_xmit drops every other protocol. */
static bool is_carried(const struct sk_buff *packet)
{
	const struct header *header = (void *)packet->data;

	if (packet->len < sizeof(*header))
		return false;
	switch (ntohs(header->protocol)) {
	case ETH_P_IP:
	case ETH_P_IPV6:
	case ETH_P_ARP:
	case ETH_P_RARP:
	case ETH_P_TIPC:
		return true;
	}
	return false;
}

static netdev_tx_t send_packet(struct sk_buff *packet, struct net_device *link)
{
	struct function *function;
	struct port *port;

	DEV_STATS_INC(link, tx_packets);
	DEV_STATS_ADD(link, tx_bytes, packet->len);
	if (is_carried(packet) && netif_carrier_ok(link) &&
	    !(is_vf(function_of(link)) && READ_ONCE(fault) == DROPS_FRAMES)) {
		rcu_read_lock();
		for_each_function(port, function) {
			offer(rcu_dereference(function->link), packet, link);
			offer(rcu_dereference(function->child), packet, link);
		}
		rcu_read_unlock();
	}
	dev_consume_skb_any(packet);
	return NETDEV_TX_OK;
}

/* ipoib_change_mtu: more than the group's MTU succeeds, and gives the group's. */
static int change_mtu(struct net_device *link, int mtu)
{
	struct ipoib *ipoib = ipoib_of(link);

	if (mtu < ETH_MIN_MTU + 4 || mtu > PORT_MTU)
		return -EINVAL;
	ipoib->admin_mtu = mtu;
	WRITE_ONCE(link->mtu, min(ipoib->admin_mtu, ipoib->group_mtu));
	return 0;
}

/* ipoib_mcast_join_finish, then ipoib_mcast_carrier_on_task. */
static void finish_join(struct net_device *link)
{
	struct ipoib *ipoib = ipoib_of(link);
	unsigned int mtu = min(partition_mtu, PORT_MTU);

	if (ipoib->admin_mtu == ipoib->group_mtu)
		ipoib->admin_mtu = mtu;
	ipoib->group_mtu = mtu;
	dev_set_mtu(link, min(ipoib->admin_mtu, mtu));
	netif_carrier_on(link);
}

static void refresh_link(struct net_device *link)
{
	struct ipoib *ipoib = ipoib_of(link);

	if (!netif_running(link) || infiniband_state(ipoib->function) != IB_PORT_ACTIVE) {
		ipoib->joining = false;
		netif_carrier_off(link);
	} else if (ipoib->joining && time_after_eq(jiffies, ipoib->join_end)) {
		ipoib->joining = false;
		finish_join(link);
	} else if (!netif_carrier_ok(link)) {
		if (!ipoib->joining)
			ipoib->join_end = jiffies + msecs_to_jiffies(carrier_delay_ms);
		ipoib->joining = true;
		refresh_at(ipoib->join_end);
	}
}

void ipoib_refresh(struct function *function)
{
	struct net_device *child = rtnl_dereference(function->child);

	refresh_link(rtnl_dereference(function->link));
	if (child)
		refresh_link(child);
}

/* ipoib_open, ipoib_stop: a child goes up and down with its parent. */
static int open_or_stop(struct net_device *link)
{
	struct net_device *child = rtnl_dereference(function_of(link)->child);

	if (child && child != link)
		dev_change_flags(child, netif_running(link) ? child->flags | IFF_UP : child->flags & ~IFF_UP, NULL);
	refresh_link(link);
	return 0;
}

/* ipoib_set_mac, ipoib_check_lladdr: only the GUID may change, and not to zero. */
static int set_address(struct net_device *link, void *address)
{
	const u8 *wanted = ((struct sockaddr_storage *)address)->__data;

	if (netif_running(link))
		return -EBUSY;
	if (memcmp(wanted, link->dev_addr, GUID_AT) || !get_unaligned_be64(wanted + GUID_AT))
		return -EINVAL;
	dev_addr_set(link, wanted);
	return 0;
}

/* ipoib_get_iflink: all that ties a child to its parent, for it has no lower link in sysfs. */
static int get_iflink(const struct net_device *link)
{
	return READ_ONCE((ipoib_of(link)->parent ?: link)->ifindex);
}

static int set_vf_guid(struct net_device *pf, int index, u64 guid, int type)
{
	return change_guid(vf_of(function_of(pf), index), guid, type);
}

static int get_vf_guid(struct net_device *pf, int index, struct ifla_vf_guid *node, struct ifla_vf_guid *port)
{
	return report_guids(vf_of(function_of(pf), index), node, port);
}

#define LINK_OPS \
	.ndo_open = open_or_stop, .ndo_stop = open_or_stop, .ndo_start_xmit = send_packet, \
	.ndo_change_mtu = change_mtu, .ndo_get_iflink = get_iflink

/* ipoib_netdev_ops_vf: a VF cannot set its address. */
static const struct net_device_ops vf_ops = { LINK_OPS };

/* ipoib_netdev_ops_pf, which a PF's child has too: no MAC, VLAN, rate, spoof check or trust. */
static const struct net_device_ops pf_ops = {
	LINK_OPS,
	.ndo_set_mac_address = set_address,
	.ndo_get_vf_config = get_vf_config,
	.ndo_set_vf_link_state = set_vf_link_state,
	.ndo_get_vf_guid = get_vf_guid,
	.ndo_set_vf_guid = set_vf_guid,
};

static size_t info_size(const struct net_device *link)
{
	return 3 * nla_total_size(sizeof(u16));
}

/* ipoib_fill_info */
static int fill_info(struct sk_buff *message, const struct net_device *link)
{
	return nla_put_u16(message, IFLA_IPOIB_PKEY, ipoib_of(link)->pkey) ?:
	       nla_put_u16(message, IFLA_IPOIB_MODE, IPOIB_MODE_DATAGRAM) ?:
	       nla_put_u16(message, IFLA_IPOIB_UMCAST, 0);
}

/* ipoib_del_child_link: deleting any other link succeeds, and does nothing. */
static void delete_child(struct net_device *link, struct list_head *doomed)
{
	if (!ipoib_of(link)->parent)
		return;
	RCU_INIT_POINTER(function_of(link)->child, NULL);
	synchronize_net();
	unregister_netdevice_queue(link, doomed);
}

/* ipoib_link_ops: though the link has a kind, it goes back to the host when its namespace dies. */
static struct rtnl_link_ops link_kind = {
	.kind = "ipoib",
	.netns_refund = true,
	.get_size = info_size,
	.fill_info = fill_info,
	.dellink = delete_child,
};

static ssize_t pkey_show(struct device *device, struct device_attribute *attribute, char *buffer)
{
	return sysfs_emit(buffer, "0x%04x\n", ipoib_of(to_net_dev(device))->pkey);
}
static DEVICE_ATTR_RO(pkey);

static ssize_t mode_show(struct device *device, struct device_attribute *attribute, char *buffer)
{
	return sysfs_emit(buffer, "datagram\n");
}
static DEVICE_ATTR_RO(mode);

static ssize_t parent_show(struct device *device, struct device_attribute *attribute, char *buffer)
{
	return sysfs_emit(buffer, "%s\n", ipoib_of(to_net_dev(device))->parent->name);
}
static DEVICE_ATTR_RO(parent);

static struct attribute *child_files[] = { &dev_attr_parent.attr, &dev_attr_pkey.attr, &dev_attr_mode.attr, NULL };
static const struct attribute_group child_group = { .attrs = child_files }, parent_group = { .attrs = child_files + 1 };

/* ipoib_setup_common, ipoib_ndo_init */
static void set_up(struct net_device *link)
{
	link->type = ARPHRD_INFINIBAND;
	link->addr_len = INFINIBAND_ALEN;
	link->hard_header_len = sizeof(struct header);
	link->header_ops = &header_ops;
	link->ethtool_ops = &link_ethtool_ops;
	link->rtnl_link_ops = &link_kind;
	link->flags = IFF_BROADCAST | IFF_MULTICAST;
	link->features = NETIF_F_VLAN_CHALLENGED;
	link->tx_queue_len = 256;
	link->mtu = PORT_MTU;
	link->max_mtu = 65520;
}

/* Each new link has a new queue pair, and so a new address. */
static void set_addresses(struct net_device *link)
{
	static atomic_t last_queue_pair = ATOMIC_INIT(0x100);
	u8 address[INFINIBAND_ALEN];

	/* ipoib_cm_dev_init sets the flag that offers connected mode. */
	address[0] = 0x80;
	put_unaligned_be24(atomic_inc_return(&last_queue_pair), address + 1);
	put_unaligned_be64(SUBNET_PREFIX, address + GID_AT);
	put_unaligned_be64(function_of(link)->port_guid, address + GUID_AT);
	dev_addr_set(link, address);
	/* The broadcast group of RFC 4391. */
	put_unaligned_be32(0xffffff, link->broadcast);
	put_unaligned_be32(0xff12401b, link->broadcast + GID_AT);
	put_unaligned_be16(ipoib_of(link)->pkey, link->broadcast + PKEY_AT);
	put_unaligned_be64(0xffffffff, link->broadcast + GUID_AT);
}

/* ipoib_add_port, or with a parent ipoib_vlan_add. */
static int add_link(struct ib_device *rdma, const char *name, struct net_device *parent)
{
	struct net_device *link = alloc_netdev(sizeof(struct ipoib), name, NET_NAME_UNKNOWN, set_up);
	struct function *function = function_of_rdma(rdma);

	if (!link)
		return -ENOMEM;
	*ipoib_of(link) = (struct ipoib){
		.function = function,
		.parent = parent,
		.pkey = parent ? CHILD_PKEY : 0xffff,
		.admin_mtu = PORT_MTU,
		.group_mtu = PORT_MTU,
	};
	link->netdev_ops = is_vf(function) ? &vf_ops : &pf_ops;
	link->sysfs_groups[0] = parent ? &child_group : &parent_group;
	/* ipoib_parent_init puts a link under its PCI function. ipoib_child_init does not, so a child is virtual. */
	SET_NETDEV_DEV(link, parent ? NULL : rdma->dev.parent);
	set_addresses(link);
	if (ipoib_follows)
		dev_net_set(link, read_pnet(&rdma->coredev.rdma_net));
	return publish_link(link, parent ? &function->child : &function->link);
}

static int add_links(struct ib_device *rdma)
{
	struct function *function = function_of_rdma(rdma);
	int error = function ? add_link(rdma, "ib%d", NULL) : -EOPNOTSUPP;

	if (!error && child_link && function == ports[0].functions)
		add_link(rdma, "ib0.8001", bound_link(function));
	return error;
}

/* ipoib_remove_one */
static void remove_links(struct ib_device *rdma, void *data)
{
	remove_link(&function_of_rdma(rdma)->child);
	remove_link(&function_of_rdma(rdma)->link);
}

static struct ib_client client = { .name = "vfrdma_ipoib", .add = add_links, .remove = remove_links };

int ipoib_init(void)
{
	int error;

	if (kernel_ipoib)
		return 0;
	error = rtnl_link_register(&link_kind);
	if (error)
		return error;
	error = ib_register_client(&client);
	if (error)
		rtnl_link_unregister(&link_kind);
	return error;
}

void ipoib_exit(void)
{
	if (kernel_ipoib)
		return;
	ib_unregister_client(&client);
	rtnl_link_unregister(&link_kind);
}

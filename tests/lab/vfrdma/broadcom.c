// SPDX-License-Identifier: GPL-2.0
/* Broadcom's bnxt_en and bnxt_re. */
#include "vfrdma.h"

static bool rdma_ends_with_link;
module_param(rdma_ends_with_link, bool, 0644);
MODULE_PARM_DESC(rdma_ends_with_link, "broadcom: an RDMA device ends when its link changes namespace, as in Linux 6.1");

/* Where a function's RDMA device is in the life that bnxt_re_netdev_event of Linux 6.1 gives it. */
static struct life {
	enum { UNBOUND, PRESENT, ENDING, ABSENT, STARTING } stage;
	struct function *function;
	struct work_struct work;
} lives[PORTS][1 + MAX_VFS];

static struct life *life_of(const struct function *function)
{
	return &lives[function->port->index][1 + function->index];
}

/* bnxt_re_register_ib: the GUID comes from the link's address, so it is never zero. */
static int add_device(struct function *function)
{
	return roce_add(function, eui64_of(bound_link(function)));
}

static void end_or_start_device(struct work_struct *work)
{
	struct life *life = container_of(work, struct life, work);
	struct function *function = life->function;

	if (function->rdma) {
		rdma_remove(function->rdma);
		function->rdma = NULL;
	} else {
		add_device(function);
	}
	rtnl_lock();
	if (life->stage != UNBOUND)
		life->stage = function->rdma ? PRESENT : ABSENT;
	rtnl_unlock();
}

/*
 * A move sends both events under one hold of RTNL, which bnxt_re_dealloc_driver needs. So the move that ends a device
 * cannot start the next, for bnxt_register_dev finds the old one. The move after that does, on the host.
 */
static int on_link_event(struct notifier_block *block, unsigned long event, void *info)
{
	struct net_device *link = netdev_notifier_info_to_dev(info);
	struct life *life;

	if (link->ethtool_ops != &link_ethtool_ops)
		return NOTIFY_DONE;
	life = life_of(function_of(link));
	if (event == NETDEV_UNREGISTER && life->stage == PRESENT && rdma_ends_with_link)
		life->stage = ENDING;
	else if (event == NETDEV_REGISTER && life->stage == ABSENT)
		life->stage = STARTING;
	else
		return NOTIFY_DONE;
	queue_work(system_unbound_wq, &life->work);
	return NOTIFY_OK;
}

static struct notifier_block link_events = { .notifier_call = on_link_event };

static int bind(struct function *function)
{
	struct life *life = life_of(function);
	int error;

	life->function = function;
	INIT_WORK(&life->work, end_or_start_device);
	error = ethernet_add(function, function->settings.mac) ?: add_device(function);
	if (error)
		return error;
	rtnl_lock();
	/* bnxt_init_mac_addr tells the PF. */
	ether_addr_copy(function->settings.own_mac, bound_link(function)->dev_addr);
	life->stage = PRESENT;
	rtnl_unlock();
	return 0;
}

static void unbind(struct function *function)
{
	rtnl_lock();
	life_of(function)->stage = UNBOUND;
	rtnl_unlock();
	cancel_work_sync(&life_of(function)->work);
	ethernet_unbind(function);
}

static int admit(struct function *vf, enum setting setting, struct settings *wanted)
{
	/* bnxt_set_vf_vlan */
	if (!wanted->vlan && wanted->qos)
		return -EINVAL;
	/* bnxt_set_vf_bw */
	return wanted->min_rate > SPEED_MBPS || wanted->max_rate > SPEED_MBPS ? -EINVAL : 0;
}

/* bnxt_get_vf_config: with no admin MAC the driver gives the VF's own, and it never gives the VLAN's protocol. */
static int report(struct function *vf, struct ifla_vf_info *info)
{
	if (is_zero_ether_addr(vf->settings.mac))
		memcpy(info->mac, vf->settings.own_mac, ETH_ALEN);
	return 0;
}

/* bnxt_update_vf_mac: the admin MAC reaches the link when that is opened. */
static int open_vf(struct function *vf, struct net_device *link)
{
	if (!is_zero_ether_addr(vf->settings.mac))
		eth_hw_addr_set(link, vf->settings.mac);
	return 0;
}

/* bnxt_change_mac_addr, bnxt_vf_configure_mac: an untrusted VF is held to its admin MAC. */
static int admit_own_mac(struct function *vf, const u8 *mac)
{
	struct settings *settings = &vf->settings;

	if (ether_addr_equal(mac, bound_link(vf)->dev_addr))
		return 0;
	if (!is_zero_ether_addr(settings->mac) && !settings->trusted && !ether_addr_equal(mac, settings->mac))
		return -EADDRNOTAVAIL;
	ether_addr_copy(settings->own_mac, mac);
	return 0;
}

static int watch_links(void)
{
	return register_netdevice_notifier(&link_events);
}

static void stop_watching_links(void)
{
	unregister_netdevice_notifier(&link_events);
}

const struct personality broadcom = {
	.name = "broadcom",
	.pf_driver = "bnxt_en",
	.rdma_name = "bnxt_re%d",
	.needs_pf_up = true,
	.bind = bind,
	.unbind = unbind,
	.refresh = ethernet_refresh,
	.init = watch_links,
	.exit = stop_watching_links,
	.admit = admit,
	.report = report,
	.open_vf = open_vf,
	.admit_own_mac = admit_own_mac,
};

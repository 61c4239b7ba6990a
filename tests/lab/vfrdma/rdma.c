// SPDX-License-Identifier: GPL-2.0
/*
 * A function's RDMA device. It has a uverbs node, but no verbs for users and so no traffic.
 *
 * The RDMA core does the rest for real: <function>/infiniband/<name> in sysfs, netlink, the GID table and moves
 * between namespaces.
 */
#include <rdma/ib_addr.h>
#include "vfrdma.h"

static bool no_uverbs;
module_param(no_uverbs, bool, 0644);
MODULE_PARM_DESC(no_uverbs, "Devices registered from now on have no uverbs node");

struct vfr_device {
	struct ib_device ib;
	struct function *function;
};

struct vfr_context {
	struct ib_ucontext ib;
};

static int query_device(struct ib_device *ib, struct ib_device_attr *attr, struct ib_udata *udata)
{
	attr->max_pkeys = 1;
	return 0;
}

/* mlx5_query_port_roce: the port's state and MTU are the link's. */
static int query_port(struct ib_device *ib, u32 port, struct ib_port_attr *attr)
{
	struct net_device *link = ib_device_get_netdev(ib, port);
	bool up = link && netif_running(link) && netif_carrier_ok(link);

	attr->state = up ? IB_PORT_ACTIVE : IB_PORT_DOWN;
	attr->phys_state = up ? IB_PORT_PHYS_STATE_LINK_UP : IB_PORT_PHYS_STATE_DISABLED;
	attr->max_mtu = IB_MTU_4096;
	attr->active_mtu = personality && link ? iboe_get_mtu(link->mtu) : IB_MTU_1024;
	attr->active_width = personality ? IB_WIDTH_4X : IB_WIDTH_1X;
	attr->active_speed = personality ? IB_SPEED_EDR : IB_SPEED_SDR;
	attr->gid_tbl_len = 32;
	attr->pkey_tbl_len = 1;
	attr->ip_gids = true;
	dev_put(link);
	return 0;
}

static int query_pkey(struct ib_device *ib, u32 port, u16 index, u16 *pkey)
{
	*pkey = 0xffff;
	return 0;
}

static int port_immutable(struct ib_device *ib, u32 port, struct ib_port_immutable *immutable)
{
	immutable->core_cap_flags = RDMA_CORE_CAP_PROT_ROCE | RDMA_CORE_CAP_PROT_ROCE_UDP_ENCAP | RDMA_CORE_CAP_ETH_AH;
	/* rdma_cm keeps defaults only for a device with a connection manager, and iWARP's needs no queue pair. */
	immutable->core_cap_flags |= RDMA_CORE_CAP_IW_CM;
	immutable->gid_tbl_len = 32;
	immutable->pkey_tbl_len = 1;
	return 0;
}

/* The core offers rdma_cm only a device that has every verb, unless the driver vouches for it. */
static int enable(struct ib_device *ib)
{
	ib->kverbs_provider = true;
	return 0;
}

static enum rdma_link_layer link_layer(struct ib_device *ib, u32 port)
{
	return IB_LINK_LAYER_ETHERNET;
}

/* The core moves a device between namespaces only if its driver has this operation. */
static void disassociate(struct ib_ucontext *context)
{
}

/* The core makes a uverbs node only for a driver that has this operation. */
static int alloc_context(struct ib_ucontext *context, struct ib_udata *udata)
{
	return 0;
}

static int add_gid(const struct ib_gid_attr *attr, void **context)
{
	bool link_local = attr->gid.global.subnet_prefix == cpu_to_be64(SUBNET_PREFIX);

	return READ_ONCE(fault) == NO_GID && !link_local ? -EIO : 0;
}

static int del_gid(const struct ib_gid_attr *attr, void **context)
{
	return 0;
}

static void firmware_version(struct ib_device *ib, char *version)
{
	strscpy(version, FIRMWARE, IB_FW_VERSION_NAME_MAX);
}

static const struct ib_device_ops uverbs_ops = {
	.alloc_ucontext = alloc_context,
	.dealloc_ucontext = disassociate,
	INIT_RDMA_OBJ_SIZE(ib_ucontext, vfr_context, ib),
};

static const struct ib_device_ops firmware_ops = {
	.add_gid = add_gid,
	.del_gid = del_gid,
	.get_dev_fw_str = firmware_version,
};

static const struct ib_device_ops roce_ops = {
	.owner = THIS_MODULE,
	.driver_id = RDMA_DRIVER_UNKNOWN,
	.query_device = query_device,
	.query_port = query_port,
	.query_pkey = query_pkey,
	.enable_driver = enable,
	.get_port_immutable = port_immutable,
	.get_link_layer = link_layer,
	.disassociate_ucontext = disassociate,
};

/* `function` is NULL under `igb`, and `link` on InfiniBand. */
struct ib_device *rdma_add(struct pci_dev *pci, struct function *function, struct net_device *link, u64 node_guid)
{
	struct vfr_device *vfr = ib_alloc_device(vfr_device, ib);
	int error;

	if (!vfr)
		return NULL;
	vfr->function = function;
	vfr->ib.node_type = RDMA_NODE_IB_CA;
	vfr->ib.phys_port_cnt = 1;
	vfr->ib.num_comp_vectors = 1;
	vfr->ib.dev.parent = &pci->dev;
	vfr->ib.node_guid = pci->is_virtfn && READ_ONCE(fault) == NO_GUID ? 0 : cpu_to_be64(node_guid);
	/* Of two sets with the same operation, the first one counts. */
	if (!link && kernel_ipoib)
		ib_set_device_ops(&vfr->ib, &verbs_ops);
	if (!link)
		ib_set_device_ops(&vfr->ib, &infiniband_ops);
	ib_set_device_ops(&vfr->ib, &roce_ops);
	if (function)
		ib_set_device_ops(&vfr->ib, &firmware_ops);
	if (!no_uverbs)
		ib_set_device_ops(&vfr->ib, &uverbs_ops);
	error = link ? ib_device_set_netdev(&vfr->ib, link, 1) : 0;
	if (error || ib_register_device(&vfr->ib, function ? personality->rdma_name : "vfr_%d", NULL)) {
		ib_dealloc_device(&vfr->ib);
		return NULL;
	}
	return &vfr->ib;
}

void rdma_remove(struct ib_device *rdma)
{
	if (!rdma)
		return;
	ib_unregister_device(rdma);
	ib_dealloc_device(rdma);
}

/* NULL for another driver's device. */
struct function *function_of_rdma(struct ib_device *rdma)
{
	return rdma->ops.owner == THIS_MODULE ? container_of(rdma, struct vfr_device, ib)->function : NULL;
}

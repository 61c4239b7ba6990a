// SPDX-License-Identifier: GPL-2.0
/* ConnectX on InfiniBand: the port, and the GUIDs and policy that a PF sets for its VFs. */
#include <rdma/ib_mad.h>
#include "vfrdma.h"

static bool subnet_manager = true;
module_param_cb(subnet_manager, &refreshing_bool, &subnet_manager, 0644);
MODULE_PARM_DESC(subnet_manager, "infiniband: the fabric has a subnet manager");

bool ipoib_follows;
module_param(ipoib_follows, bool, 0644);
MODULE_PARM_DESC(ipoib_follows, "infiniband: a link is made in its RDMA device's namespace, as from Linux 6.17");

unsigned int partition_mtu = 2044;
module_param(partition_mtu, uint, 0644);
MODULE_PARM_DESC(partition_mtu, "infiniband: the MTU that a link learns when it joins the broadcast group");

unsigned int carrier_delay_ms = 100;
module_param(carrier_delay_ms, uint, 0644);
MODULE_PARM_DESC(carrier_delay_ms, "infiniband: how long that join takes");

bool kernel_ipoib;
module_param(kernel_ipoib, bool, 0444);
MODULE_PARM_DESC(kernel_ipoib, "infiniband: the ports have verbs, and the links are left to the kernel's ib_ipoib");

/* The default partition, and the child link's. */
static const u16 pkeys[] = { 0xffff, 0x8001 };

/* Firmware and the subnet manager decide this, and no driver's source shows it. The IPoIB link has no part in it. */
enum ib_port_state infiniband_state(const struct function *function)
{
	u32 policy = is_vf(function) ? READ_ONCE(function->vport_state) : IFLA_VF_LINK_STATE_AUTO;
	bool plugged = is_plugged(function->port);

	if (policy == IFLA_VF_LINK_STATE_DISABLE || (policy == IFLA_VF_LINK_STATE_AUTO && !plugged))
		return IB_PORT_DOWN;
	if (!function->port_guid || function->port_guid == U64_MAX)
		return IB_PORT_DOWN;
	return plugged && READ_ONCE(subnet_manager) ? IB_PORT_ACTIVE : IB_PORT_INIT;
}

u16 lid_of(const struct function *function)
{
	return MANAGER_LID + 1 + function->port->index * (1 + MAX_VFS) + 1 + function->index;
}

static int query_port(struct ib_device *rdma, u32 port, struct ib_port_attr *attr)
{
	struct function *function = function_of_rdma(rdma);

	attr->state = infiniband_state(function);
	attr->phys_state = is_plugged(function->port) ? IB_PORT_PHYS_STATE_LINK_UP : IB_PORT_PHYS_STATE_POLLING;
	attr->lid = attr->state == IB_PORT_ACTIVE ? lid_of(function) : 0xffff;
	attr->sm_lid = attr->state == IB_PORT_ACTIVE ? MANAGER_LID : 0;
	attr->subnet_prefix = SUBNET_PREFIX;
	attr->max_mtu = IB_MTU_4096;
	attr->active_mtu = IB_MTU_4096;
	attr->active_width = IB_WIDTH_4X;
	attr->active_speed = IB_SPEED_EDR;
	attr->gid_tbl_len = 1;
	attr->pkey_tbl_len = ARRAY_SIZE(pkeys);
	return 0;
}

static int query_gid(struct ib_device *rdma, u32 port, int index, union ib_gid *gid)
{
	gid->global.subnet_prefix = cpu_to_be64(SUBNET_PREFIX);
	gid->global.interface_id = cpu_to_be64(function_of_rdma(rdma)->port_guid);
	return 0;
}

static int query_pkey(struct ib_device *rdma, u32 port, u16 index, u16 *pkey)
{
	if (index >= ARRAY_SIZE(pkeys))
		return -EINVAL;
	*pkey = pkeys[index];
	return 0;
}

static int port_immutable(struct ib_device *rdma, u32 port, struct ib_port_immutable *immutable)
{
	if (kernel_ipoib) {
		immutable->core_cap_flags = RDMA_CORE_PORT_IBA_IB & ~RDMA_CORE_CAP_IB_SMI;
		immutable->max_mad_size = IB_MGMT_MAD_SIZE;
	} else {
		/* iWARP's connection manager stands in for InfiniBand's, which needs a queue pair. */
		immutable->core_cap_flags = RDMA_CORE_CAP_PROT_IB | RDMA_CORE_CAP_AF_IB | RDMA_CORE_CAP_IW_CM;
	}
	immutable->gid_tbl_len = 1;
	immutable->pkey_tbl_len = ARRAY_SIZE(pkeys);
	return 0;
}

static enum rdma_link_layer link_layer(struct ib_device *rdma, u32 port)
{
	return IB_LINK_LAYER_INFINIBAND;
}

const struct ib_device_ops infiniband_ops = {
	.query_port = query_port,
	.query_gid = query_gid,
	.query_pkey = query_pkey,
	.get_port_immutable = port_immutable,
	.get_link_layer = link_layer,
};

/* mlx5_ib_set_vf_guid */
int change_guid(struct function *vf, u64 guid, int type)
{
	if (!vf)
		return -EINVAL;
	if (type == IFLA_VF_IB_NODE_GUID)
		vf->settings.node_guid = guid;
	else
		vf->settings.port_guid = guid;
	return 0;
}

/* mlx5_ib_get_vf_guid: the values last set, whether or not the VF has them yet. */
int report_guids(struct function *vf, struct ifla_vf_guid *node, struct ifla_vf_guid *port)
{
	if (!vf)
		return -EINVAL;
	node->guid = vf->settings.node_guid;
	port->guid = vf->settings.port_guid;
	return 0;
}

/* mlx5_ib_get_vf_config gives only the policy, and ipoib_get_vf_config adds the PF's own address as the VF's. */
static int report(struct function *vf, struct ifla_vf_info *info)
{
	struct net_device *pf = rtnl_dereference(pf_of(vf)->link);

	*info = (struct ifla_vf_info){ .vf = vf->index, .linkstate = vf->settings.link_state };
	if (pf)
		memcpy(info->mac, pf->dev_addr, pf->addr_len);
	return 0;
}

/* sriov_restore_guids: GUIDs and a policy outlive a change in the number of VFs. */
static void create_vf(struct function *vf)
{
}

static int bind(struct function *function)
{
	u64 own = guid_of_mac(factory_mac(function->port));

	if (!is_vf(function)) {
		rtnl_lock();
		for (int i = 1; i <= MAX_VFS; i++)
			function[i].settings = (struct settings){ .link_state = IFLA_VF_LINK_STATE_DISABLE };
		function->settings = (struct settings){ .node_guid = own, .port_guid = own };
		rtnl_unlock();
	}
	function->port_guid = function->settings.port_guid;
	function->rdma = rdma_add(function->pci, function, NULL, function->settings.node_guid);
	return function->rdma ? 0 : -ENOMEM;
}

/* The link belongs to a client of the RDMA device, and goes with that. */
static void unbind(struct function *function)
{
	rdma_remove(function->rdma);
	function->rdma = NULL;
}

const struct personality infiniband = {
	.name = "infiniband",
	.pf_driver = "mlx5_core",
	.rdma_name = "mlx5_%d",
	.infiniband = true,
	.bind = bind,
	.unbind = unbind,
	.refresh = ipoib_refresh,
	.init = ipoib_init,
	.exit = ipoib_exit,
	.create_vf = create_vf,
	.report = report,
};

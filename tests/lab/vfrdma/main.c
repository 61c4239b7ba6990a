// SPDX-License-Identifier: GPL-2.0
/* The choice of personality, and the parameters that several files obey. */
#include "vfrdma.h"

static const struct personality *const personalities[] = { &mlx5, &switchdev, &dpu, &infiniband, &intel, &broadcom };
const struct personality *personality;

static char *personality_name = "igb";
module_param_named(personality, personality_name, charp, 0444);
MODULE_PARM_DESC(personality, "igb, mlx5, switchdev, dpu, infiniband, intel or broadcom");

static const char *const fault_names[] = {
	[NO_FAULT] = "",
	[IGNORES_VLAN] = "ignores_vlan",
	[NO_GUID] = "no_guid",
	[NO_GID] = "no_gid",
	[DROPS_FRAMES] = "drops_frames",
};
enum fault fault;

static int set_fault(const char *name, const struct kernel_param *parameter)
{
	int found = sysfs_match_string(fault_names, name);

	if (found < 0)
		return found;
	WRITE_ONCE(fault, found);
	return 0;
}

static int get_fault(char *buffer, const struct kernel_param *parameter)
{
	return sysfs_emit(buffer, "%s\n", fault_names[fault]);
}
module_param_call(fault, set_fault, get_fault, NULL, 0644);
MODULE_PARM_DESC(fault, "How the driver misbehaves: ignores_vlan, no_guid, no_gid, drops_frames, or empty");

static int forget_node_guid(struct pci_dev *pci)
{
	struct function *vf;

	rtnl_lock();
	vf = function_at(pci);
	if (vf)
		vf->settings.node_guid = 0;
	rtnl_unlock();
	return vf ? 0 : -ENODEV;
}

static int zero_guid(const char *address, const struct kernel_param *parameter)
{
	struct device *vf = bus_find_device_by_name(&pci_bus_type, NULL, address);
	int error = -ENODEV;

	if (vf && to_pci_dev(vf)->is_virtfn)
		error = personality ? forget_node_guid(to_pci_dev(vf)) : igb_zero_guid(to_pci_dev(vf));
	put_device(vf);
	return error;
}
module_param_call(zero_guid, zero_guid, NULL, NULL, 0200);
MODULE_PARM_DESC(zero_guid, "The PCI address of a VF whose node GUID is zero from its next bind, as a new VF's is");

static int __init vfrdma_init(void)
{
	if (!strcmp(personality_name, "igb"))
		return igb_init();
	for (int i = 0; i < ARRAY_SIZE(personalities); i++) {
		if (!strcmp(personality_name, personalities[i]->name)) {
			personality = personalities[i];
			return drivers_init();
		}
	}
	pr_err("vfrdma: there is no personality %s\n", personality_name);
	return -EINVAL;
}

static void __exit vfrdma_exit(void)
{
	if (personality)
		drivers_exit();
	else
		igb_exit();
}

module_init(vfrdma_init);
module_exit(vfrdma_exit);
MODULE_DESCRIPTION("The behaviour of real SR-IOV and RDMA drivers on emulated NICs, for tests");
MODULE_LICENSE("GPL");

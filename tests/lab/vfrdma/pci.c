// SPDX-License-Identifier: GPL-2.0
/* The PCI drivers of QEMU's igb functions. The drivers use the card's SR-IOV capability, and none of its registers. */
#include "vfrdma.h"

#define PF_ID 0x10c9
#define VF_ID 0x10ca

struct port ports[PORTS];

/* Ports are numbered in the order in which the kernel found them, as igb names its links. */
static struct port *port_at(struct pci_dev *pf)
{
	struct pci_dev *other = NULL;
	int index = 0;

	while ((other = pci_get_device(PCI_VENDOR_ID_INTEL, PF_ID, other)) && other != pf)
		index++;
	pci_dev_put(other);
	return other && index < PORTS ? &ports[index] : NULL;
}

struct function *function_at(struct pci_dev *pci)
{
	struct port *port = port_at(pci_physfn(pci));
	int index = pci->is_virtfn ? pci_iov_vf_id(pci) : -1;

	if (!port || index < -1 || index >= MAX_VFS)
		return NULL;
	return &port->functions[1 + index];
}

static void remove_vfs(struct function *pf)
{
	pci_disable_sriov(pf->pci);
	for (int i = 1; i <= MAX_VFS; i++)
		remove_link(&pf[i].representor);
}

static int create_vfs(struct function *pf, int count)
{
	int error = 0;

	if (count > MAX_VFS)
		return -ERANGE;
	rtnl_lock();
	for (struct function *vf = pf + 1; vf <= pf + count; vf++) {
		if (personality->create_vf)
			personality->create_vf(vf);
		else
			vf->settings = (struct settings){};
		vf->vport_state = vf->settings.link_state;
		vf->resetting = false;
	}
	pf->port->had_vfs = true;
	rtnl_unlock();
	for (int i = 1; i <= count && personality->representors && !error; i++)
		error = representor_add(&pf[i]);
	error = error ?: pci_enable_sriov(pf->pci, count);
	if (error)
		remove_vfs(pf);
	return error ?: count;
}

static int configure_vfs(struct pci_dev *pci, int count)
{
	struct function *pf = pci_get_drvdata(pci);

	/* bnxt_sriov_configure: while the PF is down it does nothing, and gives no error. */
	if (personality->needs_pf_up && !netif_running(bound_link(pf)))
		return 0;
	if (count)
		return create_vfs(pf, count);
	remove_vfs(pf);
	return 0;
}

static int probe(struct pci_dev *pci, const struct pci_device_id *id)
{
	struct function *function = function_at(pci);
	int error;

	if (!function || (is_vf(function) && !pf_of(function)->pci))
		return -ENODEV;
	pci_set_drvdata(pci, function);
	function->pci = pci;
	error = personality->bind(function);
	if (error) {
		personality->unbind(function);
		function->pci = NULL;
	}
	return error;
}

static void remove(struct pci_dev *pci)
{
	struct function *function = pci_get_drvdata(pci);

	if (!is_vf(function))
		remove_vfs(function);
	personality->unbind(function);
	function->pci = NULL;
}

static const struct pci_device_id pf_ids[] = { { PCI_VDEVICE(INTEL, PF_ID) }, {} };
static const struct pci_device_id vf_ids[] = { { PCI_VDEVICE(INTEL, VF_ID) }, {} };
static const struct pci_device_id all_ids[] = { { PCI_VDEVICE(INTEL, PF_ID) }, { PCI_VDEVICE(INTEL, VF_ID) }, {} };

static struct pci_driver pf_driver = { .probe = probe, .remove = remove, .sriov_configure = configure_vfs };
static struct pci_driver vf_driver = { .probe = probe, .remove = remove, .id_table = vf_ids };

static int register_drivers(void)
{
	int error;

	pf_driver.name = personality->pf_driver;
	pf_driver.id_table = personality->vf_driver ? pf_ids : all_ids;
	vf_driver.name = personality->vf_driver;
	error = pci_register_driver(&pf_driver);
	if (error || !vf_driver.name)
		return error;
	error = pci_register_driver(&vf_driver);
	if (error)
		pci_unregister_driver(&pf_driver);
	return error;
}

static void end_personality(void)
{
	stop_refreshing();
	if (personality->exit)
		personality->exit();
}

int drivers_init(void)
{
	struct function *function;
	struct port *port;
	int error;

	rtnl_lock();
	for_each_function(port, function) {
		port->index = port - ports;
		function->port = port;
		function->index = function - port->functions - 1;
	}
	rtnl_unlock();
	error = personality->init ? personality->init() : 0;
	if (error)
		return error;
	error = register_drivers();
	if (error)
		end_personality();
	return error;
}

void drivers_exit(void)
{
	pci_unregister_driver(&pf_driver);
	if (vf_driver.name)
		pci_unregister_driver(&vf_driver);
	end_personality();
}

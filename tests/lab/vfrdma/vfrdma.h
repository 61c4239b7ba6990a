/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Test fixture: make the lab's emulated NICs behave as those of a real driver do.
 *
 * Under the personality `igb`, the module only adds an RDMA device to each VF of the real igb. Under every other, it
 * drives the PCI functions itself, and their frames cross a wire made of software.
 *
 * A function named in a comment is the one in Linux 6.12 that has the behaviour.
 *
 * RTNL guards all state, and frames find links under RCU. RDMA devices come and go outside RTNL, since their clients
 * take it.
 */
#ifndef VFRDMA_H
#define VFRDMA_H

#include <linux/etherdevice.h>
#include <linux/module.h>
#include <linux/pci.h>
#include <linux/rtnetlink.h>
#include <rdma/ib_verbs.h>

#define PORTS 2
#define MAX_VFS 7
#define SPEED_MBPS 100000
/* Tells a report from the lab from one of a real card, whose driver has the same name. */
#define FIRMWARE "vfrdma"

/* What a PF keeps about a VF. This record outlives the VF's driver. */
struct settings {
	u8 mac[ETH_ALEN] __aligned(2);
	/* The address that the VF last told its PF of. */
	u8 own_mac[ETH_ALEN] __aligned(2);
	u16 vlan;
	u8 qos;
	__be16 vlan_proto;
	bool spoofchk, trusted;
	u32 link_state, min_rate, max_rate;
	u64 node_guid, port_guid;
};

enum setting { SET_MAC, SET_VLAN, SET_RATE, SET_SPOOFCHK, SET_TRUST, SET_LINK_STATE };

/* A PF or a VF. All are static, so a pointer to one is never stale. */
struct function {
	struct port *port;
	/* The VF's number, or -1 for the PF. */
	int index;
	/* NULL while the driver is not bound. */
	struct pci_dev *pci;
	struct ib_device *rdma;
	struct net_device __rcu *link, *representor, *child;
	struct settings settings;
	/* The link state that firmware obeys, which in switchdev mode is not the one reported. */
	u32 vport_state;
	/* The port GUID as it was at the bind. */
	u64 port_guid;
	bool resetting;
	unsigned long reset_end;
};

struct port {
	int index;
	bool had_vfs;
	u8 pfc_priorities;
	/* The PF, then its VFs. */
	struct function functions[1 + MAX_VFS];
};

/* A driver's ways. Operations from `init` on are optional. */
struct personality {
	const char *name, *pf_driver, *vf_driver, *rdma_name;
	bool infiniband, representors, needs_pf_up;

	/* Make and remove a function's link and RDMA device. */
	int (*bind)(struct function *function);
	void (*unbind)(struct function *function);
	/* Brings a function's carrier in line with its causes. */
	void (*refresh)(struct function *function);

	int (*init)(void);
	void (*exit)(void);
	/* Gives a VF its first settings. Without it, they are all zero. */
	void (*create_vf)(struct function *vf);
	/* Refuses or amends the settings that a change would leave. */
	int (*admit)(struct function *vf, enum setting setting, struct settings *wanted);
	/* Amends the PF's report of a VF. */
	int (*report)(struct function *vf, struct ifla_vf_info *info);
	int (*open_vf)(struct function *vf, struct net_device *link);
	/* Refuses a VF's change to its own address. */
	int (*admit_own_mac)(struct function *vf, const u8 *mac);
	/* The one source that the spoof check admits. Without it, that is the link's address. */
	const u8 *(*true_source)(struct function *vf);
	int (*port_name)(struct net_device *link, char *name, size_t size);
	int (*switch_id)(struct net_device *link, struct netdev_phys_item_id *id);
};

extern const struct personality mlx5, switchdev, dpu, infiniband, intel, broadcom;

/* dcb.c */
extern const struct dcbnl_rtnl_ops pf_dcb_ops;

/* main.c */
enum fault { NO_FAULT, IGNORES_VLAN, NO_GUID, NO_GID, DROPS_FRAMES };
/* NULL under `igb`. */
extern const struct personality *personality;
extern enum fault fault;

/* igb.c */
int igb_init(void);
void igb_exit(void);
int igb_zero_guid(struct pci_dev *vf);

/* pci.c */
extern struct port ports[PORTS];
int drivers_init(void);
void drivers_exit(void);
struct function *function_at(struct pci_dev *pci);

/* rdma.c */
struct ib_device *rdma_add(struct pci_dev *pci, struct function *function, struct net_device *link, u64 node_guid);
void rdma_remove(struct ib_device *rdma);
struct function *function_of_rdma(struct ib_device *rdma);

/* wire.c */
bool is_plugged(const struct port *port);
void refresh(void);
void refresh_at(unsigned long time);
void stop_refreshing(void);
extern const struct kernel_param_ops refreshing_bool;
void set_carrier(struct net_device *link, bool on);
void receive_frame(struct net_device *link, const struct sk_buff *frame, bool untag);
netdev_tx_t send_frame(struct sk_buff *frame, struct net_device *link);

/* settings.c */
struct function *vf_of(struct function *pf, int index);
int report_vf(struct function *vf, struct ifla_vf_info *info);
int change_link_state(struct function *vf, int state);
int get_vf_config(struct net_device *pf, int index, struct ifla_vf_info *info);
int set_vf_mac(struct net_device *pf, int index, u8 *mac);
int set_vf_vlan(struct net_device *pf, int index, u16 vlan, u8 qos, __be16 proto);
int set_vf_rate(struct net_device *pf, int index, int min, int max);
int set_vf_spoofchk(struct net_device *pf, int index, bool on);
int set_vf_trust(struct net_device *pf, int index, bool on);
int set_vf_link_state(struct net_device *pf, int index, int state);

/* ethernet.c */
extern const struct ethtool_ops link_ethtool_ops;
struct net_device *ethernet_alloc(struct function *function, struct pci_dev *parent, const struct net_device_ops *ops);
int publish_link(struct net_device *link, struct net_device __rcu **stored);
void remove_link(struct net_device __rcu **stored);
int ethernet_add(struct function *function, const u8 *vf_mac);
int roce_add(struct function *function, u64 node_guid);
void ethernet_unbind(struct function *function);
void ethernet_refresh(struct function *function);
u64 eui64_of(const struct net_device *link);

/* representor.c */
int representor_add(struct function *vf);

/* infiniband.c */
#define SUBNET_PREFIX 0xfe80000000000000ULL
#define MANAGER_LID 1
extern bool kernel_ipoib, ipoib_follows;
extern unsigned int partition_mtu, carrier_delay_ms;
extern const struct ib_device_ops infiniband_ops;
enum ib_port_state infiniband_state(const struct function *function);
u16 lid_of(const struct function *function);
int change_guid(struct function *vf, u64 guid, int type);
int report_guids(struct function *vf, struct ifla_vf_guid *node, struct ifla_vf_guid *port);

/* verbs.c */
extern const struct ib_device_ops verbs_ops;
void announce_port_states(void);

/* subnet.c */
struct ib_sa_mad;
bool answer_query(struct ib_sa_mad *query, unsigned int *delay_ms);

/* ipoib.c */
int ipoib_init(void);
void ipoib_exit(void);
void ipoib_refresh(struct function *function);

#define for_each_function(port, function) \
	for (port = ports; port < ports + PORTS; port++) \
		for (function = port->functions; function <= port->functions + MAX_VFS; function++)

static inline bool is_vf(const struct function *function)
{
	return function->index >= 0;
}

static inline struct function *pf_of(const struct function *function)
{
	return function->port->functions;
}

/* Every link's private data starts with its function. */
static inline struct function *function_of(const struct net_device *link)
{
	return *(struct function **)netdev_priv(link);
}

/* For the function's own bind and unbind, between which its Ethernet link stays. */
static inline struct net_device *bound_link(const struct function *function)
{
	return rcu_dereference_protected(function->link, true);
}

/* Three bytes, ff:fe, three bytes, as node_guid_gen_from_mac has it. */
static inline u64 guid_of_mac(u64 mac)
{
	return (mac >> 24) << 40 | 0xfffeULL << 24 | (mac & 0xffffff);
}

/* A PF's address from the factory. */
static inline u64 factory_mac(const struct port *port)
{
	return 0x525400a00000ULL + (port->index << 8);
}

#endif

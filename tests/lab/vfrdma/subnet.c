// SPDX-License-Identifier: GPL-2.0
/* The subnet administrator, as far as ib_ipoib needs one: it lets a port join any group, and finds paths. */
#include <rdma/ib_mad.h>
#include <rdma/ib_sa.h>
#include "vfrdma.h"

#define EXACTLY (IB_SA_EQ << 6)
#define NO_RECORDS 0x0300
#define IPOIB_QKEY 0x0b1b

/* The two records as they are on the wire, up to the last field that is used. */
struct membership {
	union ib_gid group, port;
	__be32 qkey;
	__be16 group_lid;
	u8 mtu, traffic_class;
	__be16 pkey;
	u8 rate;
} __packed;

struct path_record {
	__be64 service;
	union ib_gid destination, source;
	__be16 destination_lid, source_lid;
	__be32 flow;
	u8 traffic_class, count;
	__be16 pkey, service_level;
	u8 mtu, rate;
} __packed;

static u8 mtu_field(void)
{
	return EXACTLY | ib_mtu_int_to_enum(READ_ONCE(partition_mtu) + 4);
}

/* Returns how long the answer takes. A link has carrier once it has joined the broadcast group. */
static unsigned int join(struct membership *record)
{
	record->qkey = cpu_to_be32(IPOIB_QKEY);
	record->group_lid = IB_MULTICAST_LID_BASE;
	record->mtu = mtu_field();
	record->rate = EXACTLY | IB_RATE_100_GBPS;
	return record->group.global.interface_id == cpu_to_be64(0xffffffff) ? READ_ONCE(carrier_delay_ms) : 0;
}

static __be16 lid_at(__be64 guid)
{
	struct function *function;
	struct port *port;

	for_each_function(port, function)
		if (READ_ONCE(function->pci) && function->port_guid == be64_to_cpu(guid) &&
		    infiniband_state(function) == IB_PORT_ACTIVE)
			return cpu_to_be16(lid_of(function));
	return 0;
}

static bool find_path(struct path_record *record)
{
	record->destination_lid = lid_at(record->destination.global.interface_id);
	record->source_lid = lid_at(record->source.global.interface_id);
	record->mtu = mtu_field();
	record->rate = EXACTLY | IB_RATE_100_GBPS;
	return record->destination_lid && record->source_lid;
}

/* Turns a query into its answer. Returns false if the datagram is not for the administrator. */
bool answer_query(struct ib_sa_mad *query, unsigned int *delay_ms)
{
	struct ib_mad_hdr *header = &query->mad_hdr;
	u16 attribute = be16_to_cpu(header->attr_id);

	*delay_ms = 0;
	if (header->mgmt_class != IB_MGMT_CLASS_SUBN_ADM || header->method & IB_MGMT_METHOD_RESP)
		return false;
	if (attribute == IB_SA_ATTR_MC_MEMBER_REC && header->method == IB_MGMT_METHOD_SET)
		*delay_ms = join((void *)query->data);
	if (attribute == IB_SA_ATTR_PATH_REC && !find_path((void *)query->data))
		header->status = cpu_to_be16(NO_RECORDS);
	if (header->method == IB_MGMT_METHOD_SET)
		header->method = IB_MGMT_METHOD_GET;
	header->method |= IB_MGMT_METHOD_RESP;
	return true;
}

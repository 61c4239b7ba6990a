// SPDX-License-Identifier: GPL-2.0
/*
 * Unreliable datagrams for the kernel's own users, which is enough for ib_mad, ib_sa and ib_ipoib.
 *
 * The devices do no DMA, so the address in a work request is a pointer, and a send is a copy.
 */
#include <linux/interrupt.h>
#include <linux/kfifo.h>
#include <rdma/ib_mad.h>
#include <rdma/ib_sa.h>
#include "vfrdma.h"

struct completion_queue {
	struct ib_cq ib;
	DECLARE_KFIFO_PTR(completions, struct ib_wc);
	bool armed;
	struct tasklet_struct interrupt;
};

struct buffer {
	u64 id;
	struct ib_sge memory;
};

struct queue_pair {
	struct ib_qp ib;
	struct list_head entry;
	struct function *function;
	enum ib_qp_state state;
	u16 pkey_index;
	/* ipoib_ib_dev_open_default would miss the interrupt of a packet that came before its first join. */
	bool has_joined;
	DECLARE_KFIFO_PTR(buffers, struct buffer);
	/* For a port's management queue pair: the administrator's answers, and the port's state as last announced. */
	struct list_head answers;
	struct delayed_work answering;
	enum ib_port_state announced;
};

struct answer {
	struct list_head entry;
	unsigned long due;
	struct ib_sa_mad mad;
};

struct address {
	struct ib_ah ib;
	struct rdma_ah_attr attr;
};

struct packet {
	struct ib_grh route;
	u16 source_lid;
	u32 source_number, length;
	void *data;
};

/* Guards every queue. ib_ipoib and ib_mad post with interrupts off. */
static DEFINE_SPINLOCK(lock);
static LIST_HEAD(queue_pairs);

#define cq_of(pointer) container_of(pointer, struct completion_queue, ib)
#define qp_of(pointer) container_of(pointer, struct queue_pair, ib)
#define address_of(pointer) container_of(pointer, struct address, ib)

static void interrupt(struct tasklet_struct *tasklet)
{
	struct completion_queue *cq = from_tasklet(cq, tasklet, interrupt);

	if (cq->ib.comp_handler)
		cq->ib.comp_handler(&cq->ib, cq->ib.cq_context);
}

static void complete_work(struct ib_cq *ib, const struct ib_wc *completion)
{
	struct completion_queue *cq = cq_of(ib);

	kfifo_in(&cq->completions, completion, 1);
	if (cq->armed)
		tasklet_schedule(&cq->interrupt);
	cq->armed = false;
}

static int create_cq(struct ib_cq *ib, const struct ib_cq_init_attr *attr, struct uverbs_attr_bundle *user)
{
	if (user)
		return -EOPNOTSUPP;
	ib->cqe = attr->cqe;
	tasklet_setup(&cq_of(ib)->interrupt, interrupt);
	/* ipoib_transport_dev_init asks for room for connected mode too, which is more than one allocation holds. */
	return kfifo_alloc(&cq_of(ib)->completions, min(attr->cqe, 1024U), GFP_KERNEL);
}

static int destroy_cq(struct ib_cq *ib, struct ib_udata *user)
{
	tasklet_kill(&cq_of(ib)->interrupt);
	kfifo_free(&cq_of(ib)->completions);
	return 0;
}

static int poll_cq(struct ib_cq *ib, int most, struct ib_wc *completions)
{
	guard(spinlock_irqsave)(&lock);
	return kfifo_out(&cq_of(ib)->completions, completions, most);
}

static int arm_cq(struct ib_cq *ib, enum ib_cq_notify_flags flags)
{
	guard(spinlock_irqsave)(&lock);
	cq_of(ib)->armed = true;
	return flags & IB_CQ_REPORT_MISSED_EVENTS && !kfifo_is_empty(&cq_of(ib)->completions);
}

static void receive(struct queue_pair *qp, const struct packet *packet)
{
	struct ib_wc completion = {
		.qp = &qp->ib,
		.opcode = IB_WC_RECV,
		.byte_len = sizeof(packet->route) + packet->length,
		.src_qp = packet->source_number,
		.slid = packet->source_lid,
		.wc_flags = packet->route.dgid.raw[0] ? IB_WC_GRH : 0,
		.pkey_index = qp->pkey_index,
		.port_num = 1,
	};
	struct buffer buffer;
	void *memory;

	if (qp->state < IB_QPS_RTR || !kfifo_peek(&qp->buffers, &buffer) || buffer.memory.length < completion.byte_len)
		return;
	kfifo_skip(&qp->buffers);
	memory = ib_virt_dma_to_ptr(buffer.memory.addr);
	memcpy(memory, &packet->route, sizeof(packet->route));
	memcpy(memory + sizeof(packet->route), packet->data, packet->length);
	completion.wr_id = buffer.id;
	complete_work(qp->ib.recv_cq, &completion);
}

static void flush_buffers(struct queue_pair *qp)
{
	struct ib_wc completion = { .qp = &qp->ib, .opcode = IB_WC_RECV, .status = IB_WC_WR_FLUSH_ERR };
	struct buffer buffer;

	while (kfifo_get(&qp->buffers, &buffer)) {
		completion.wr_id = buffer.id;
		complete_work(qp->ib.recv_cq, &completion);
	}
}

static void deliver_answers(struct work_struct *work)
{
	struct queue_pair *qp = container_of(work, struct queue_pair, answering.work);
	struct packet packet = { .source_lid = MANAGER_LID, .source_number = 1, .length = sizeof(struct ib_sa_mad) };
	struct answer *answer, *next;

	guard(spinlock_irqsave)(&lock);
	list_for_each_entry_safe(answer, next, &qp->answers, entry) {
		if (time_before(jiffies, answer->due))
			continue;
		packet.data = &answer->mad;
		receive(qp, &packet);
		list_del(&answer->entry);
		kfree(answer);
	}
	if (!list_empty(&qp->answers))
		schedule_delayed_work(&qp->answering, 1);
}

static void ask_administrator(struct queue_pair *qp, const struct packet *packet)
{
	struct answer *answer = kzalloc(sizeof(*answer), GFP_ATOMIC);
	unsigned int delay_ms;

	if (!answer)
		return;
	memcpy(&answer->mad, packet->data, min(packet->length, sizeof(answer->mad)));
	if (!answer_query(&answer->mad, &delay_ms)) {
		kfree(answer);
		return;
	}
	answer->due = jiffies + msecs_to_jiffies(delay_ms);
	list_add_tail(&answer->entry, &qp->answers);
	schedule_delayed_work(&qp->answering, 0);
}

/* A group's packets go to the whole partition, and the IP stack drops those that it did not ask for. */
static bool is_for(const struct queue_pair *qp, const struct queue_pair *sender, const struct ib_ud_wr *request)
{
	u32 lid = rdma_ah_get_dlid(&address_of(request->ah)->attr);

	if (qp->ib.qp_type != IB_QPT_UD || qp->pkey_index != sender->pkey_index ||
	    infiniband_state(qp->function) != IB_PORT_ACTIVE)
		return false;
	if (request->remote_qpn == IB_MULTICAST_QPN)
		return qp != sender && READ_ONCE(qp->has_joined);
	return request->remote_qpn == qp->ib.qp_num && lid == lid_of(qp->function);
}

static void send(struct queue_pair *sender, const struct ib_ud_wr *request)
{
	static u8 data[4096];
	const struct rdma_ah_attr *address = &address_of(request->ah)->attr;
	struct packet packet = { .source_lid = lid_of(sender->function), .source_number = sender->ib.qp_num, .data = data };
	struct queue_pair *qp;

	if (infiniband_state(sender->function) != IB_PORT_ACTIVE)
		return;
	for (const struct ib_sge *part = request->wr.sg_list; part < request->wr.sg_list + request->wr.num_sge; part++) {
		if (part->length > sizeof(data) - packet.length)
			return;
		memcpy(data + packet.length, ib_virt_dma_to_ptr(part->addr), part->length);
		packet.length += part->length;
	}
	if (sender->ib.qp_type == IB_QPT_GSI)
		return ask_administrator(sender, &packet);
	if (is_vf(sender->function) && READ_ONCE(fault) == DROPS_FRAMES)
		return;
	if (rdma_ah_get_ah_flags(address) & IB_AH_GRH)
		packet.route.dgid = address->grh.dgid;
	list_for_each_entry(qp, &queue_pairs, entry)
		if (is_for(qp, sender, request))
			receive(qp, &packet);
}

static int post_send(struct ib_qp *ib, const struct ib_send_wr *request, const struct ib_send_wr **failed)
{
	guard(spinlock_irqsave)(&lock);
	for (; request; request = request->next) {
		struct ib_wc completion = { .qp = ib, .wr_id = request->wr_id, .opcode = IB_WC_SEND };

		if (qp_of(ib)->state == IB_QPS_RTS)
			send(qp_of(ib), ud_wr(request));
		else
			completion.status = IB_WC_WR_FLUSH_ERR;
		complete_work(ib->send_cq, &completion);
	}
	return 0;
}

static int post_recv(struct ib_qp *ib, const struct ib_recv_wr *request, const struct ib_recv_wr **failed)
{
	struct queue_pair *qp = qp_of(ib);

	guard(spinlock_irqsave)(&lock);
	for (; request; request = request->next) {
		if (request->num_sge != 1 || kfifo_is_full(&qp->buffers)) {
			*failed = request;
			return -ENOMEM;
		}
		kfifo_put(&qp->buffers, ((struct buffer){ request->wr_id, *request->sg_list }));
	}
	if (qp->state == IB_QPS_ERR)
		flush_buffers(qp);
	return 0;
}

static int create_qp(struct ib_qp *ib, struct ib_qp_init_attr *attr, struct ib_udata *user)
{
	static u32 last_number = 0x100;
	struct queue_pair *qp = qp_of(ib);

	if (attr->qp_type != IB_QPT_UD && attr->qp_type != IB_QPT_GSI)
		return -EOPNOTSUPP;
	if (kfifo_alloc(&qp->buffers, attr->cap.max_recv_wr, GFP_KERNEL))
		return -ENOMEM;
	qp->function = function_of_rdma(ib->device);
	qp->announced = infiniband_state(qp->function);
	INIT_LIST_HEAD(&qp->answers);
	INIT_DELAYED_WORK(&qp->answering, deliver_answers);
	guard(spinlock_irqsave)(&lock);
	ib->qp_num = attr->qp_type == IB_QPT_GSI ? 1 : ++last_number;
	list_add(&qp->entry, &queue_pairs);
	return 0;
}

static int modify_qp(struct ib_qp *ib, struct ib_qp_attr *attr, int mask, struct ib_udata *user)
{
	struct queue_pair *qp = qp_of(ib);

	guard(spinlock_irqsave)(&lock);
	if (mask & IB_QP_PKEY_INDEX)
		qp->pkey_index = attr->pkey_index;
	if (mask & IB_QP_STATE)
		qp->state = attr->qp_state;
	if (qp->state == IB_QPS_ERR)
		flush_buffers(qp);
	if (qp->state == IB_QPS_RESET) {
		kfifo_reset(&qp->buffers);
		qp->has_joined = false;
	}
	return 0;
}

static int destroy_qp(struct ib_qp *ib, struct ib_udata *user)
{
	struct queue_pair *qp = qp_of(ib);
	struct answer *answer, *next;

	scoped_guard(spinlock_irqsave, &lock)
		list_del(&qp->entry);
	cancel_delayed_work_sync(&qp->answering);
	list_for_each_entry_safe(answer, next, &qp->answers, entry)
		kfree(answer);
	kfifo_free(&qp->buffers);
	return 0;
}

/* A management queue pair exists only while its device can take events. */
void announce_port_states(void)
{
	struct queue_pair *qp;

	guard(spinlock_irqsave)(&lock);
	list_for_each_entry(qp, &queue_pairs, entry) {
		enum ib_port_state state = infiniband_state(qp->function);
		struct ib_event event = { .device = qp->ib.device, .element.port_num = 1 };

		if (qp->ib.qp_type != IB_QPT_GSI || state == qp->announced)
			continue;
		qp->announced = state;
		event.event = state == IB_PORT_ACTIVE ? IB_EVENT_PORT_ACTIVE : IB_EVENT_PORT_ERR;
		ib_dispatch_event(&event);
	}
}

static int create_ah(struct ib_ah *ib, struct rdma_ah_init_attr *init, struct ib_udata *user)
{
	address_of(ib)->attr = *init->ah_attr;
	/* The core holds the reference to it. */
	address_of(ib)->attr.grh.sgid_attr = NULL;
	return 0;
}

static int query_ah(struct ib_ah *ib, struct rdma_ah_attr *attr)
{
	*attr = address_of(ib)->attr;
	return 0;
}

static int destroy_ah(struct ib_ah *ib, u32 flags)
{
	return 0;
}

static int alloc_pd(struct ib_pd *pd, struct ib_udata *user)
{
	return user ? -EOPNOTSUPP : 0;
}

static int dealloc_pd(struct ib_pd *pd, struct ib_udata *user)
{
	return 0;
}

static int attach_group(struct ib_qp *qp, union ib_gid *group, u16 lid)
{
	WRITE_ONCE(qp_of(qp)->has_joined, true);
	return 0;
}

static int detach_group(struct ib_qp *qp, union ib_gid *group, u16 lid)
{
	return 0;
}

static int modify_port(struct ib_device *rdma, u32 port, int mask, struct ib_port_modify *change)
{
	return 0;
}

static int query_device(struct ib_device *rdma, struct ib_device_attr *attr, struct ib_udata *user)
{
	attr->max_pkeys = 2;
	attr->max_send_sge = 1;
	attr->kernel_cap_flags = IBK_LOCAL_DMA_LKEY | (is_vf(function_of_rdma(rdma)) ? IBK_VIRTUAL_FUNCTION : 0);
	return 0;
}

static int get_config(struct ib_device *pf, int index, u32 port, struct ifla_vf_info *info)
{
	return report_vf(vf_of(function_of_rdma(pf), index), info);
}

static int set_link_state(struct ib_device *pf, int index, u32 port, int state)
{
	return change_link_state(vf_of(function_of_rdma(pf), index), state);
}

static int get_guids(struct ib_device *pf, int index, u32 port, struct ifla_vf_guid *node, struct ifla_vf_guid *own)
{
	return report_guids(vf_of(function_of_rdma(pf), index), node, own);
}

static int set_guid(struct ib_device *pf, int index, u32 port, u64 guid, int type)
{
	return change_guid(vf_of(function_of_rdma(pf), index), guid, type);
}

/* Does what ipoib_add_port does from Linux 6.17, then declines, so that ib_ipoib sets the link up as usual. */
static int place_link(struct ib_device *rdma, u32 port, struct net_device *link, void *unused)
{
	if (ipoib_follows && !strcmp(link->name, "ib%d"))
		dev_net_set(link, read_pnet(&rdma->coredev.rdma_net));
	return -EOPNOTSUPP;
}

static int link_parameters(struct ib_device *rdma, u32 port, enum rdma_netdev_t type,
			   struct rdma_netdev_alloc_params *parameters)
{
	*parameters = (struct rdma_netdev_alloc_params){
		.sizeof_priv = sizeof(struct rdma_netdev),
		.txqs = 1,
		.rxqs = 1,
		.initialize_rdma_netdev = place_link,
	};
	return 0;
}

const struct ib_device_ops verbs_ops = {
	.query_device = query_device,
	.modify_port = modify_port,
	.alloc_pd = alloc_pd,
	.dealloc_pd = dealloc_pd,
	.create_ah = create_ah,
	.query_ah = query_ah,
	.destroy_ah = destroy_ah,
	.create_cq = create_cq,
	.destroy_cq = destroy_cq,
	.poll_cq = poll_cq,
	.req_notify_cq = arm_cq,
	.create_qp = create_qp,
	.modify_qp = modify_qp,
	.destroy_qp = destroy_qp,
	.post_send = post_send,
	.post_recv = post_recv,
	.attach_mcast = attach_group,
	.detach_mcast = detach_group,
	.get_vf_config = get_config,
	.set_vf_link_state = set_link_state,
	.get_vf_guid = get_guids,
	.set_vf_guid = set_guid,
	.rdma_netdev_get_params = link_parameters,
	.size_ib_pd = sizeof(struct ib_pd),
	INIT_RDMA_OBJ_SIZE(ib_ah, address, ib),
	INIT_RDMA_OBJ_SIZE(ib_cq, completion_queue, ib),
	INIT_RDMA_OBJ_SIZE(ib_qp, queue_pair, ib),
};

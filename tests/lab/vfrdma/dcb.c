// SPDX-License-Identifier: GPL-2.0
/*
 * A PF's Data Center Bridging. As with mlx5e_dcbnl_ops, the kernel keeps the table of DSCP values, and the driver has
 * no table of what it trusts.
 */
#include <net/dcbnl.h>
#include "vfrdma.h"

/* mlx5e_dcbnl_ieee_getpfc */
static int get_pfc(struct net_device *pf, struct ieee_pfc *pfc)
{
	pfc->pfc_cap = IEEE_8021QAZ_MAX_TCS;
	pfc->pfc_en = function_of(pf)->port->pfc_priorities;
	return 0;
}

static int set_pfc(struct net_device *pf, struct ieee_pfc *pfc)
{
	function_of(pf)->port->pfc_priorities = pfc->pfc_en;
	return 0;
}

const struct dcbnl_rtnl_ops pf_dcb_ops = {
	.ieee_getpfc = get_pfc,
	.ieee_setpfc = set_pfc,
};

/* A plugin exits in its panic hook, so it never needs Rust's unwind tables, which are a tenth of each executable. Only
   GNU ld can drop them file by file. The C libraries keep theirs, and so does `railyard`, whose agent outlives a panic
   in one of its tasks. */
SECTIONS {
  /DISCARD/ : {
    */cni_sbr-*.rcgu.o(.eh_frame .gcc_except_table*)
    */cni_sriov_rdma-*.rcgu.o(.eh_frame .gcc_except_table*)
    */ipam_whereabouts_rs-*.rcgu.o(.eh_frame .gcc_except_table*)
  }
} INSERT AFTER .text;

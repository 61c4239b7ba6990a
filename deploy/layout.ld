/* A panic aborts, so Rust's unwind tables, a tenth of each executable, are never needed. With link-time optimisation
   rustc emits them even when told not to, and only GNU ld can drop them file by file. The C libraries keep theirs:
   without those, a backtrace that RUST_BACKTRACE asks for would abort. */
SECTIONS { /DISCARD/ : { *.rcgu.o(.eh_frame) } } INSERT AFTER .text;

/* The kernel maps code 64 kB at a fault, so code that runs together should lie together. Symbols bear their crates'
   names, and so do generic functions for their types. A pattern that matches nothing does no harm. */
SECTIONS {
  .text.cluster : {
    *(.text.*rustls* .text.*webpki* .text.*aws_lc_rs* .text.*hyper* .text.*kube_* .text.*tower* .text._ZN4http*)
    *(.text.*http..* .text.*saphyr* .text.*granit* .text.*9addresses5store10kubernetes* .text.*addresses..store..kube*)
    *libaws_lc_sys-*.rlib:*(.text .text.*)
  }
  .text.rare : {
    *(.text.*regex* .text.*aho_corasick* .text.*jsonpath* .text.*pest* .text.*annotate_snippets* .text.*jiff*)
    *(.text.*gimli* .text.*addr2line* .text.*rustc_demangle* .text.*miniz*)
  }
} INSERT BEFORE .text;

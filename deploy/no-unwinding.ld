/* A panic aborts, so Rust's unwind tables, a tenth of each executable, are never needed. With link-time optimisation
   rustc emits them even when told not to, and only GNU ld can drop them file by file. The C libraries keep theirs:
   without those, a backtrace that RUST_BACKTRACE asks for would abort. */
SECTIONS { /DISCARD/ : { *.rcgu.o(.eh_frame) } } INSERT AFTER .text;

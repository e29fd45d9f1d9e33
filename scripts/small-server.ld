/* A panic aborts the shipped server, so nothing reads these tables. */
SECTIONS { /DISCARD/ : { *(.eh_frame) *(.gcc_except_table*) } } INSERT AFTER .text;

/* Rust calls this only to word the crash on a stack overflow, and goes on if it gets anything but 0.
   glibc's brings in all of scanf. */
pthread_getattr_np = getpid;

/* Nothing has libc print a floating-point number. */
__printf_fp = abort;
__printf_fp_l = abort;
__printf_fphex = abort;

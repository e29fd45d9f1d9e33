/* A panic aborts the shipped server, so nothing reads these tables. */
SECTIONS { /DISCARD/ : { *(.eh_frame) *(.gcc_except_table*) } } INSERT AFTER .text;

/* Rust calls this only to word the crash on a stack overflow, and goes on if it gets anything but 0.
   glibc's brings in all of scanf. */
pthread_getattr_np = getpid;

/* Nothing has libc print a floating-point number. */
__printf_fp = abort;
__printf_fp_l = abort;
__printf_fphex = abort;
/* Nor has anything a stream of wide characters. */
__vfwprintf_internal = abort;

/* What puts names in a backtrace never runs without the tables above. It is left unmapped, and
   scripts/dist cuts it out. Only large functions are named: a small one may share its code with another. */
SECTIONS {
  .never_run 0 (INFO) : {
    *(.text.*5Cache11with_global* .text.*5gimli*_7Context3new .text.*_7Mapping9new_debug)
    *(.text.*5gimli4read5dwarfI*_4UnitI*E3newCs* .text.*5gimli4read*15parse_attribute*)
    *(.text.*_8OnceCell*9addr2line*8try_init* .text.*9addr2line*14parse_children*)
    *(.text.*_11RngListIter*E4nextCs* .text.*11miniz_oxide7inflate4core10decompress)
    *(.text.*14rustc_demangle12try_demangle .text.*_7Printer10print_path .text.*_7Printer11print_const)
    *(.text.*_7Printer10print_type .text.*_13DemangleStyle*7Display3fmt .text.*9addr2line4line11render_file*)
    *(.text.*_13Abbreviations6insert .text.*5gimli4read4unit*_9Attribute*5value* .text.*15skip_attributes*)
    *(.text.*5gimli3elf*_6Object5parse .text.*_7Mapping18load_dwarf_package .text.*25find_function_or_location*)
  }
} INSERT AFTER .comment;

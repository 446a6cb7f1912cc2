/* Compiled in a Ruby source tree, for its debug information. Nothing in it is ever run. */

#include "ruby/internal/config.h"
#include "ruby/version.h"

#include "id.h"
#include "internal/class.h"
#include "internal/imemo.h"
#include "iseq.h"
#include "method.h"
#include "vm_core.h"
#include "ractor_core.h"

/* The walk has these built in. Each is the same from 2.6 to 4.0. */
_Static_assert(VM_FRAME_MAGIC_MASK == 0x7fff0001, "frame magic");
_Static_assert(VM_FRAME_MAGIC_METHOD == 0x11110001 && VM_FRAME_MAGIC_CFUNC == 0x55550001, "frame magic");
_Static_assert(VM_FRAME_MAGIC_IFUNC == 0x66660001 && VM_FRAME_MAGIC_DUMMY == 0x79990001, "frame magic");
_Static_assert(VM_ENV_FLAG_LOCAL == 2 && VM_FRAME_FLAG_BMETHOD == 0x40, "environment flags");
_Static_assert(VM_ENV_DATA_INDEX_ME_CREF == -2 && VM_ENV_DATA_INDEX_SPECVAL == -1, "environment");
_Static_assert(imemo_svar == 2 && imemo_ment == 6 && imemo_iseq == 7 && FL_USHIFT == 12, "imemo types");
_Static_assert(offsetof(struct vm_svar, cref_or_me) == 8, "svar");
_Static_assert(offsetof(struct rb_thread_struct, lt_node) == 0, "list of threads");
_Static_assert(offsetof(struct iseq_insn_info_entry, line_no) == 0, "line entry");
_Static_assert(ISEQ_TYPE_METHOD == 1 && ISEQ_TYPE_BLOCK == 2 && ISEQ_TYPE_RESCUE == 4, "iseq types");
_Static_assert(ISEQ_TYPE_ENSURE == 5 && ISEQ_TYPE_EVAL == 6 && ISEQ_TYPE_PLAIN == 8, "iseq types");
_Static_assert(THREAD_RUNNABLE == 0 && THREAD_STOPPED_FOREVER == 2, "thread status");
_Static_assert(VM_METHOD_TYPE_BMETHOD == 4 && VM_METHOD_TYPE_MINIMUM_BITS == 4 && block_type_proc == 3, "define_method");
_Static_assert(offsetof(rb_proc_t, block.as.captured.code) == 16 && offsetof(rb_proc_t, block.type) == 24, "proc");
_Static_assert(RUBY_EVENT_COVERAGE_LINE == 0x10000 && RUBY_EVENT_COVERAGE_BRANCH == 0x20000, "events");
_Static_assert(RUBY_T_OBJECT == 1 && RUBY_T_CLASS == 2 && RUBY_T_MODULE == 3 && RUBY_T_STRING == 5, "types");
_Static_assert(RUBY_T_ARRAY == 7 && RUBY_T_DATA == 12 && RUBY_T_IMEMO == 26, "types");
_Static_assert(RSTRING_NOEMBED == 1 << 13 && RARRAY_EMBED_FLAG == 1 << 13, "embedding");
_Static_assert(RARRAY_EMBED_LEN_SHIFT == 15 && RUBY_ID_SCOPE_SHIFT == 4, "shifts");
_Static_assert(offsetof(struct RArray, as.ary) == offsetof(struct RArray, as.heap.len), "array");

/* crates/ruby/src/attach/locks.rs finds the locks by these distances. */
#define DISTANCE(type, first, second) (offsetof(type, second) - offsetof(type, first))
#define MUTEX sizeof(rb_nativethread_lock_t)
_Static_assert(DISTANCE(rb_thread_t, self, ractor) == 8, "a thread's Ractor");
_Static_assert(DISTANCE(rb_vm_t, ractor.set, ractor.cnt) == 16, "the count of Ractors");
_Static_assert(DISTANCE(rb_vm_t, ractor.main_thread, ractor.sync.lock_owner) == 8 + MUTEX, "the VM's lock");
#if RUBY_API_VERSION_CODE >= 30300
_Static_assert(DISTANCE(rb_ractor_t, threads.set, threads.sched.running) == 32 + MUTEX, "the GVL");
_Static_assert(DISTANCE(rb_thread_t, ec, sched.node.readyq) == 24, "the queue for the GVL");
#endif

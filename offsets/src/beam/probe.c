/* Compiled inside a configured OTP source tree, only for its debug information. */

/* The only definition of `struct ranges`. It includes most of the VM's headers. */
#include "beam_ranges.c"
#include "erl_bif_table.h"
#include "erl_bits.h"
#include "erl_db.h"
#include "erl_version.h"
#include "export.h"
#include "erl_binary.h"
#include "register.h"
#define GET_ERL_ALLOC_UTIL_IMPL
#include "erl_alloc_util.h"

/* The release, in the form in which a whole VM has it. */
const char beamsight_banner[] = "Erlang/OTP " ERLANG_OTP_RELEASE "%s [erts-" ERLANG_VERSION "] [jit]";

/* What the profiler takes as given in every release. A release that changes one fails here. */
_Static_assert(_TAG_IMMED2_ATOM == 11 && _TAG_IMMED2_SIZE == 6, "the atom tag");
_Static_assert(TAG_PRIMARY_LIST == 1 && TAG_PRIMARY_BOXED == 2 && _CPMASK == 3, "the primary tags");
_Static_assert(_TAG_IMMED1_SMALL == 15 && _TAG_IMMED1_PID == 3, "the immediate tags");
_Static_assert(ERTS_PSFLG_GC == 1 << 17, "the collection flag");
_Static_assert(ERTS_NUM_CODE_IX == 3, "the number of code indices");
_Static_assert(INDEX_PAGE_SHIFT == 10, "the size of the atom table's segments");
#ifdef ERL_ONHEAP_BINARY_LIMIT
_Static_assert(ERL_ONHEAP_BINARY_LIMIT == 64, "the longest atom that is a heap binary");
#endif
_Static_assert(sizeof(Range) == 16 && sizeof(ErtsCodeMFA) == 24, "ranges and MFAs");
_Static_assert(LOC_FILE(1 << 24) == 1 && LINE_INVALID_LOCATION == 0, "locations");
_Static_assert(ERTS_SCHED_NORMAL == 0 && ERTS_SCHED_DIRTY_CPU == 1 && ERTS_SCHED_DIRTY_IO == 2, "scheduler types");
_Static_assert(ERTS_SSI_FLG_SLEEPING == 1 && ERTS_SSI_FLG_TSE_SLEEPING == 4 && ERTS_SSI_FLG_WAITING == 8, "sleep flags");
_Static_assert(_HEADER_ARITY_OFFS == 6 && _TAG_HEADER_ARITYVAL == 0 && _TAG_HEADER_FLOAT == 0x18, "header tags");
_Static_assert(_TAG_HEADER_EXTERNAL_PID == 0x30, "the tag of signals that are not messages");
_Static_assert(ERTS_PSFLG_FREE == 1 << 10 && ERTS_PSFLG_EXITING == 1 << 11 && ERTS_PSFLG_SUSPENDED == 1 << 16, "states");
_Static_assert(ERTS_PSFLG_ACTIVE == 1 << 13 && ERTS_PSFLG_ACTIVE_SYS == 1 << 20 && ERTS_PSFLG_DIRTY_ACTIVE_SYS == 1 << 28,
               "runnable states");
_Static_assert(ERTS_PSFLG_RUNNING == 1 << 15 && ERTS_PSFLG_RUNNING_SYS == 1 << 21 && ERTS_PSFLG_DIRTY_RUNNING == 1 << 29
               && ERTS_PSFLG_DIRTY_RUNNING_SYS == 1 << 30, "running states");

#define APART(type, first, second, bytes) (offsetof(type, second) - offsetof(type, first) == (bytes))
_Static_assert(offsetof(ProcDict, sizeMask) == 0 && offsetof(ProcDict, usedSlots) == 4
               && offsetof(ProcDict, arraySize) == 8 && offsetof(ProcDict, data) == 24, "dictionaries");
_Static_assert(APART(Process, old_hend, old_htop, 8) && APART(Process, old_hend, old_heap, 16), "the old heap");
_Static_assert(APART(ErtsPTabElementCommon, u.alive.reg, u.alive.links, 8)
               && APART(ErtsPTabElementCommon, u.alive.reg, u.alive.lt_monitors, 16)
               && APART(ErtsPTabElementCommon, u.alive.reg, u.alive.monitors, 24), "links and monitors");
_Static_assert(offsetof(ErtsMonLnkTreeNode, right) == 8 && offsetof(ErtsMonLnkTreeNode, left) == 16
               && offsetof(ErtsMonLnkListNode, next) == 0, "trees and lists of them");
_Static_assert(sizeof(ErtsMonitorDataHeap) == 2 * sizeof(ErtsLink) + 48, "a monitor");
_Static_assert(APART(Process, sig_qs.cont, sig_qs.nmsigs, 16) && offsetof(ErtsSignalInQueue, nmsigs) == 24, "queues");
#ifndef USE_VM_PROBES
_Static_assert(sizeof(ErtsMessage) == 88 && offsetof(ErtsMessage, hfrag) == 40 && offsetof(ErtsMessage, m) == 16
               && offsetof(ErlHeapFragment, used_size) == 32, "messages");
#endif
_Static_assert(offsetof(IndexSlot, index) == 16 && _TAG_IMMED1_PORT == 7, "the index of an atom, and the port tag");
#ifdef HEAP_BITS_SUBTAG
_Static_assert(_TAG_HEADER_HEAP_BITS == 0x20 && _TAG_HEADER_SUB_BITS == 0x24 && offsetof(ErlHeapBits, data) == 16
               && offsetof(ErlSubBits, base_flags) == 8 && offsetof(ErlSubBits, end) == 24, "binaries in labels");
#else
_Static_assert(_TAG_HEADER_REFC_BIN == 0x20 && _TAG_HEADER_HEAP_BIN == 0x24 && _TAG_HEADER_SUB_BIN == 0x28
               && offsetof(ErlHeapBin, data) == 16 && offsetof(ProcBin, bytes) == 32 && offsetof(ErlSubBin, offs) == 16
               && offsetof(ErlSubBin, bitoffs) == 25 && offsetof(ErlSubBin, orig) == 32, "binaries in labels");
#endif
_Static_assert(offsetof(ErlNode, sysname) == 24 && offsetof(ErlNode, dist_entry) == 40, "the node's own name");
#define FROM_END(type, field, bytes) (sizeof(type) - offsetof(type, field) == (bytes))
_Static_assert(FROM_END(ErtsMonLnkNode, other, 16) && FROM_END(ErtsMonLnkNode, offset, 8)
               && FROM_END(ErtsMonLnkNode, key_offset, 6) && offsetof(ErtsMonitorData, origin) == 0
               && offsetof(ErtsMonitorDataExtended, dist) == 2 * sizeof(ErtsMonLnkNode) + 32
               && APART(ErtsMonitorDataExtended, u.name, dist, 16)
               && offsetof(ErtsMonLnkDist, nodename) == 0,
               "the other end of a monitor");
_Static_assert(_TAG_HEADER_REF == 0x10 && sizeof(ErtsORefThing) == 24 && sizeof(ErtsPRefThing) == 32
               && offsetof(ErtsORefThing, marker) == 8 && offsetof(ExternalThing, data) == 24, "references and remote pids");
_Static_assert(APART(Process, htop, stop, 8) && offsetof(ErlHeapFragment, mem) == 40,
               "the proof of a call");
_Static_assert(APART(ErtsPTab, vola.tile.aid_ix, r.o, 52) && offsetof(ErtsPTabReadOnlyData, free_id_data) == 8
               && APART(ErtsPTabReadOnlyData, invalid_data, element_size, 16), "the ring of free pids");

_Static_assert(APART(Process, mbuf_sz, psd, 8) && ERTS_PSD_ETS_OWNED_TABLES == 6 && offsetof(DbTableCommon, fix_count) == 8
               && offsetof(DbTableCommon, owned.next) == 32 && APART(DbTableCommon, type, owner, 4)
               && APART(DbTableCommon, owner, the_name, 32) && APART(DbTableCommon, owner, btid, 40)
               && APART(DbTableCommon, owner, counters.is_decentralized, 60) && APART(DbTableCommon, owner, counters.u, 64)
               && APART(DbTableCommon, owner, status, 104) && DB_DELETE == 1 << 3 && DB_SET == 1 << 4 && DB_BAG == 1 << 5
               && DB_DUPLICATE_BAG == 1 << 6 && DB_ORDERED_SET == 1 << 7 && DB_CA_ORDERED_SET == 1 << 8, "ETS tables");
_Static_assert(ERTS_DB_TABLE_NITEMS_COUNTER_ID == 0 && ERTS_DB_TABLE_MEM_COUNTER_ID == 1 && ERTS_MAX_FLXCTR_GROUPS == 256
               && offsetof(ErtsFlxCtrDecentralizedCtrArray, array) == 16 && ERTS_CACHE_LINE_SIZE == 64, "their counters");
_Static_assert(APART(DbTableHash, nactive, segtab, 16) && APART(DbTableHash, segtab, first_segtab, 8)
               && offsetof(HashDbTerm, dbterm) == 16 && offsetof(TreeDbTerm, dbterm) == 24 && offsetof(DbTerm, size) == 8
               && offsetof(DbTerm, tpl) == 16, "their rows");
_Static_assert(offsetof(DbTableCommon, owner) == 56 + sizeof(erts_rwmtx_t) + sizeof(erts_mtx_t)
               && offsetof(DbTableCATree, root) == offsetof(DbTableTree, root)
               && offsetof(DbTableCATreeNode, u.base.root) == 24 + sizeof(erts_rwmtx_t)
               && offsetof(DbTableCATreeNode, u.route.left) == 48 + sizeof(erts_mtx_t)
               && APART(Allctr_t, fix, sbcs, 112 + sizeof(erts_mtx_t)), "locks, and the trees that have one in each node");

_Static_assert(ERTS_ALC_A_MIN == 1 && ERTS_ALC_A_COUNT == 12 && APART(Allctr_t, name_prefix, alloc_no, 8)
               && APART(Allctr_t, name_prefix, ix, 16) && APART(Allctr_t, mbc_list, sbc_list, 16)
               && APART(Allctr_t, mbc_list, cpool.util_limit, 80)
               && APART(Allctr_t, cpool.stat.blocks_size, cpool.stat.carriers_size, 192)
               && APART(Allctr_t, cpool.stat.blocks_size, main_carrier, 296) && APART(Allctr_t, sbcs, mbcs, 656)
               && offsetof(CarriersStats_t, blocks) == 80 && sizeof(BlockStats_t) == 48
               && APART(ErtsAllocatorThrSpec_t, size, allctr, 4), "allocators");
_Static_assert(offsetof(Carrier_t, next) == 8 && offsetof(Carrier_t, allctr) == 24 && CRR_FLG_MASK == 7
               && MBC_ABLK_OFFSET_SHIFT == 40, "carriers and blocks");
_Static_assert(sizeof(ErtsAlcFixList_t) == 64 && offsetof(ErtsAlcFixList_t, u.cpool.allocated) == 32
               && offsetof(ErtsAlcFixList_t, u.nocpool.allocated) == 40 && sizeof(ErtsMessageRef) == 40, "fixed sizes");
_Static_assert(APART(ErtsPTab, vola.tile.count, r.o, 56) && sizeof(IndexTable) == 128 && sizeof(Hash) == 104
               && APART(Hash, name, shift, 8) && APART(Hash, name, max_shift, 12)
               && APART(IndexTable, size, seg_table, 12)
               && APART(IndexTable, limit, seg_table, 8) && APART(IndexTable, entries, seg_table, 4)
               && sizeof(IndexSlot) == 24 && offsetof(ErtsLiteralArea, start) == 16, "counts and limits");
_Static_assert(APART(Process, off_heap, wrt_bins, 16)
               && APART(Process, mbuf, mbuf_sz, 24) && APART(Process, msg_frag, mbuf_sz, 8)
               && APART(Process, hend, abandoned_heap, 8) && APART(Process, high_water, old_hend, 8)
               && (APART(Process, gen_gcs, off_heap, 8) || APART(Process, gen_gcs, high_water, 4))
               && offsetof(struct erl_off_heap_header, next) == 16 && offsetof(ErlHeapFragment, off_heap) == 8
               && offsetof(ErlHeapFragment, alloc_size) == 24 && offsetof(ProcDict, numElements) == 16, "heaps");
#ifdef HEAP_BITS_SUBTAG
_Static_assert(HEADER_BIN_REF == 0xa8 && HEADER_SUB_BITS == 0x124 && offsetof(BinRef, val) == 8 && _TAG_HEADER_MAP == 0x2c
               && offsetof(Binary, intern.refc) == 16 && offsetof(Binary, orig_size) == 24, "large binaries");
#else
_Static_assert(HEADER_PROC_BIN == 0x160 && HEADER_SUB_BIN == 0xe8 && offsetof(ProcBin, val) == 24 && _TAG_HEADER_MAP == 0x3c
               && offsetof(Binary, intern.refc) == 8 && offsetof(Binary, orig_size) == 16, "large binaries");
#endif

//! Lists every field of the Erlang VM that the profiler reads. Each group starts with the VM's source file that has it.
//!
//! A field's name is also the recipe for reading it from DWARF: `Type.member.member` is an offset,
//! `Type` is a size, and `A - B` is the distance between two offsets.

fields! {
    /// beam_ranges.c
    RangesSize = "ranges",
    RangesCount = "ranges.n - ranges.modules",

    /// beam_code.h
    HeaderFunctionCount = "BeamCodeHeader.num_functions",
    HeaderLineTable = "BeamCodeHeader.line_table",
    HeaderMd5 = "BeamCodeHeader.md5_ptr",
    HeaderFunctions = "BeamCodeHeader.functions",
    LinesFiles = "BeamCodeLineTab_.fname_ptr",
    LinesLocationSize = "BeamCodeLineTab_.loc_size",
    LinesLocations = "BeamCodeLineTab_.loc_tab",
    LinesFunctions = "BeamCodeLineTab_.func_tab",

    /// code_ix.h
    CodeInfoSize = "ErtsCodeInfo",
    CodeInfoMfa = "ErtsCodeInfo.mfa",

    /// export.h
    ExportMfa = "Export.info.mfa",

    /// erl_bif_table.h
    BifSize = "BifEntry",
    BifFunction = "BifEntry.f",

    /// index.h, atom.h
    AtomSegments = "IndexTable.seg_table - IndexTable.htable.name",
    AtomLength = "Atom.len",
    /// Up to OTP 27 an atom points to its text. From 28 it holds a binary.
    AtomText = "Atom.name",
    AtomBinary = "Atom.u.bin",
    /// erl_bits.h
    HeapBinaryData = "ErlHeapBits.data",
    LargeBinaryData = "ErlSubBits.base_flags",

    /// erl_process.h
    ProcessStop = "Process.stop",
    ProcessHeap = "Process.heap",
    ProcessHend = "Process.hend",
    ProcessPc = "Process.i",
    ProcessReductions = "Process.reds",
    ProcessInitial = "Process.u.initial",
    ProcessCurrent = "Process.current",
    ProcessState = "Process.state",
    ProcessRegistration = "Process.common.u.alive.reg",
    ProcessDictionary = "Process.dictionary",
    ProcessHeapSize = "Process.heap_sz",
    ProcessOldHeapEnd = "Process.old_hend",
    ProcessFragmentsSize = "Process.mbuf_sz",
    QueueInner = "Process.sig_qs.first",
    QueueMiddle = "Process.sig_qs.cont",
    QueueIncoming = "Process.sig_inq.first",
    /// In older releases, the number of messages in the inner and the middle queue together.
    QueueLength = "Process.sig_qs.len",
    /// In newer releases, the number of messages in the inner queue.
    QueueInnerLength = "Process.sig_qs.mq_len",
    /// In newer releases, the number of messages after the middle queue's last signal.
    QueueTrailing = "Process.sig_qs.mlenoffs",
    SchedulerSize = "ErtsAlignedSchedulerData",
    SchedulerRegisters = "ErtsSchedulerData_.registers",
    SchedulerThread = "ErtsSchedulerData_.tid",
    SchedulerProcess = "ErtsSchedulerData_.current_process",
    SchedulerType = "ErtsSchedulerData_.type",
    SchedulerNumber = "ErtsSchedulerData_.no",
    SchedulerDirtyNumber = "ErtsSchedulerData_.dirty_no",
    SchedulerPort = "ErtsSchedulerData_.current_port",
    SchedulerSleep = "ErtsSchedulerData_.ssi",
    SleepFlags = "ErtsSchedulerSleepInfo_.flags",

    /// register.h
    RegisteredName = "RegProc.name",

    /// erl_ptab.h
    TableCapacity = "ErtsPTabReadOnlyData.max",
    TableElementSize = "ErtsPTabReadOnlyData.element_size",

    /// erl_monitor_link.h
    LinkSize = "ErtsMonLnkNode__",

    /// beam_code.h. This field and those after it are [for memory](Field::is_for_memory).
    HeaderLiterals = "BeamCodeHeader.literal_area",

    /// erl_process.h
    ProcessOffHeap = "Process.off_heap",

    /// erl_alloc_util.h
    AllocatorName = "Allctr_t_.name_prefix",
    AllocatorCarriers = "Allctr_t_.mbc_list",
    AllocatorMainCarrier = "Allctr_t_.main_carrier",
    AllocatorFixedSizes = "Allctr_t_.fix",
    AllocatorStatistics = "Allctr_t_.mbcs",

    /// erl_db_util.h, erl_db_hash.h, erl_db_tree.h
    EtsOwner = "DbTableCommon.owner",
    EtsSegments = "DbTableHash.segtab",
    EtsRoot = "DbTableTree.root",
}

/// The structures that changed between releases. Each has two forms, the older first, and a form is a list of fields. A
/// table has the fields of the first form that its release has.
pub(crate) const FORMS: [[&[Field]; 2]; 2] = [
    [&[Field::AtomText], &[Field::AtomBinary, Field::HeapBinaryData, Field::LargeBinaryData]],
    [&[Field::QueueLength], &[Field::QueueInnerLength, Field::QueueTrailing]],
];

impl Field {
    /// Whether the field is only for reading who holds the memory. Such a field is validated when it is first needed, and
    /// has no say in whether a table fits: most follow a lock, whose size depends on the libc.
    pub fn is_for_memory(self) -> bool {
        self >= Field::HeaderLiterals
    }

    /// Whether only some releases have the field.
    pub fn depends_on_release(self) -> bool {
        FORMS.as_flattened().iter().any(|form| form.contains(&self))
    }
}

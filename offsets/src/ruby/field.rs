//! Lists every field of Ruby that the profiler reads. Each group starts with Ruby's source file that has it.
//!
//! A field's name is also the recipe for reading it from DWARF: `Type.member.member` is an offset,
//! `Type` is a size, and an enumerator is its value.

fields! {
    /// vm_core.h
    ContextStack = "rb_execution_context_struct.vm_stack",
    ContextStackSize = "rb_execution_context_struct.vm_stack_size",
    ContextFrame = "rb_execution_context_struct.cfp",
    ContextThread = "rb_execution_context_struct.thread_ptr",
    ContextMachineStack = "rb_execution_context_struct.machine.stack_start",
    FrameSize = "rb_control_frame_struct",
    FramePc = "rb_control_frame_struct.pc",
    FrameIseq = "rb_control_frame_struct.iseq",
    FrameEnvironment = "rb_control_frame_struct.ep",

    ThreadObject = "rb_thread_struct.self",
    ThreadVm = "rb_thread_struct.vm",
    ThreadContext = "rb_thread_struct.ec",
    /// We want the thread's status, but that is a bit field. It is in the byte before this field.
    ThreadPriority = "rb_thread_struct.priority",
    ThreadInterrupts = "rb_thread_struct.pending_interrupt_queue",
    ThreadRootFiber = "rb_thread_struct.root_fiber",
    /// Up to 3.1 a thread has its `pthread_t` itself. From 3.2 it points to a native thread, which has the `pthread_t`.
    ThreadId = "rb_thread_struct.thread_id",
    ThreadNative = "rb_thread_struct.nt",
    NativeThreadId = "rb_native_thread.thread_id",
    /// From 3.0.
    VmRactors = "rb_vm_struct.ractor.set",
    VmMainThread = "rb_vm_struct.ractor.main_thread",

    IseqBody = "rb_iseq_struct.body",
    BodyType = "rb_iseq_constant_body.type",
    BodyLength = "rb_iseq_constant_body.iseq_size",
    BodyCode = "rb_iseq_constant_body.iseq_encoded",
    BodyPath = "rb_iseq_constant_body.location.pathobj",
    BodyLabel = "rb_iseq_constant_body.location.label",
    BodyLines = "rb_iseq_constant_body.insns_info.body",
    BodyLineCount = "rb_iseq_constant_body.insns_info.size",
    BodyLineIndex = "rb_iseq_constant_body.insns_info.succ_index_table",
    BodyParent = "rb_iseq_constant_body.parent_iseq",
    /// From 3.3.
    BodyAttributes = "rb_iseq_constant_body.builtin_attrs",

    /// iseq.h
    LineEntrySize = "iseq_insn_info_entry",

    /// method.h
    EntryDefinition = "rb_method_entry_struct.def",
    EntryOwner = "rb_method_entry_struct.owner",
    DefinitionFunction = "rb_method_definition_struct.body.cfunc.func",
    DefinitionName = "rb_method_definition_struct.original_id",
    /// From 2.7. Before, only a class has a serial number.
    DefinitionSerial = "rb_method_definition_struct.method_serial",

    /// internal/class.h. Up to 3.1 a class points to its extension, and from 3.2 the extension follows the class.
    ClassSize = "RClass",
    ClassExtension = "RClass.ptr",
    ClassSerial = "rb_classext_struct.class_serial",
    /// Up to 3.2 a class's name is a hidden instance variable. Up to 3.1 those are in a hash table, and in 3.2 they are
    /// in an array that the class's shape describes.
    ClassVariableTable = "rb_classext_struct.iv_tbl",
    TableEntries = "st_table.entries",
    TableBound = "st_table.entries_bound",
    ClassVariables = "rb_classext_struct.iv_ptr",
    VmShapes = "rb_vm_struct.shape_list",
    ShapeSize = "rb_shape",
    ShapeName = "rb_shape.edge_name",
    ShapeCount = "rb_shape.next_iv_index",
    ShapeParent = "rb_shape.parent_id",
    /// From 3.3 a class's name is a field of its extension.
    ClassPath = "rb_classext_struct.classpath",
    /// We want to know whether the name is permanent, but that is a bit field. It is in the byte after this field.
    ClassVariations = "rb_classext_struct.variation_count",
    ClassAttached = "rb_classext_struct.as.singleton_class.attached_object",
    SingletonFlag = "RUBY_FL_SINGLETON",

    /// fl_type.h. An object with all of these bits is old.
    OldFlags = "RUBY_FL_PROMOTED",

    /// rstring.h. In a version whose embedded bytes start at the offset of the length, an embedded string has its
    /// length in its flags.
    StringLength = "RString.len" | "RString.as.heap.len",
    StringPointer = "RString.as.heap.ptr",
    StringEmbedded = "RString.as.embed.ary" | "RString.as.ary",

    /// rarray.h. Embedded elements start where the length would be.
    ArrayLength = "RArray.as.heap.len",
    ArrayPointer = "RArray.as.heap.ptr",

    /// id.h
    LastOperator = "tLAST_OP_ID",
}

/// The structures that changed between versions. Each has several forms, the newest first, and a form is a list of
/// fields. A table has the fields of the first form that its version has.
pub(super) const FORMS: [&[&[Field]]; 5] = {
    use Field::*;
    [
        &[&[ThreadNative, NativeThreadId], &[ThreadId]],
        &[&[VmRactors, VmMainThread], &[]],
        &[&[BodyAttributes], &[]],
        &[&[DefinitionSerial], &[ClassSerial, ClassExtension]],
        &[
            &[ClassSize, ClassPath, ClassVariations, ClassAttached],
            &[ClassSize, ClassVariables, VmShapes, ShapeSize, ShapeName, ShapeCount, ShapeParent],
            &[ClassExtension, ClassVariableTable, TableEntries, TableBound],
        ],
    ]
};

impl Field {
    /// Whether only some versions have the field.
    pub fn depends_on_version(self) -> bool {
        FORMS.iter().copied().flatten().any(|form| form.contains(&self))
    }
}

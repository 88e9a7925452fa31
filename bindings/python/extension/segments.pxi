# The two functions of a pluggable allocator for PyTorch, which loads them from this extension by name.
#
# They run under the caching allocator's lock, for which a thread that holds the GIL may be waiting. So they touch no
# Python object, and only leave notes. The segments belong to whoever takes those, and frees them.

cdef extern from * nogil:
    """
    typedef struct segment_note { struct segment_note *next; void *memory; size_t bytes; int device; } segment_note;
    static segment_note *_Atomic segment_notes;
    static segment_note *take_notes(void) { return segment_notes ? atomic_exchange(&segment_notes, NULL) : NULL; }
    static int leave_note(void *memory, size_t bytes, int device)
    {
        segment_note *note = malloc(sizeof *note);
        if (note) {
            *note = (segment_note){segment_notes, memory, bytes, device};
            while (!atomic_compare_exchange_weak(&segment_notes, &note->next, note)) {}
        }
        return note != NULL;
    }
    __attribute__((visibility("default")))
    void *covey_segment_allocate(size_t bytes, int device, void *stream)
    {
        void *memory = NULL;
        if (covey_memory_allocate(device, bytes, &memory) == COVEY_OK && !leave_note(memory, bytes, device)) {
            covey_memory_free(memory);
            return NULL;
        }
        return memory;
    }
    __attribute__((visibility("default")))
    void covey_segment_retire(void *memory, size_t bytes, int device, void *stream)
    {
        leave_note(memory, 0, device);
    }
    """
    ctypedef struct segment_note:
        segment_note *next
        void *memory
        size_t bytes
        int device
    segment_note *take_notes()


def take_segment_notes():
    """The address, size and GPU of each segment that came since the last call, oldest first; size 0 if it went."""
    cdef segment_note *remaining = take_notes()
    cdef list notes = []
    while remaining != NULL:
        note, remaining = remaining, remaining.next
        notes.append((<uintptr_t>note.memory, note.bytes, note.device))
        free(note)
    notes.reverse()
    return notes


def free_segment(uintptr_t address):
    with nogil:
        status = covey_memory_free(<void *>address)
    check(status)

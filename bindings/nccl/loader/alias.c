/* A wheel's libnccl.so, for programs that open that name. A wheel cannot hold a link, and a copy would be a second
 * layer, with groups of its own. So this library only depends on libnccl.so.2, where dlsym goes on to look. */
typedef int covey_nccl_alias; /* C forbids an empty file */

/* NCCL_ALGO and NCCL_PROTO. Covey's algorithms are its own, so each name stands for those of the nearest shape. */
#include <stdio.h>
#include <string.h>

#include "error.h"
#include "twins.h"

enum { BROADCAST, REDUCE, ALL_GATHER, REDUCE_SCATTER, ALL_REDUCE, FUNCTIONS };
enum { TREE, RING, COLLNET_DIRECT, COLLNET_CHAIN, NVLS, NVLS_TREE, PAT };
enum { LL, LL128, SIMPLE };

static const char *const functions[] = {"Broadcast", "Reduce", "AllGather", "ReduceScatter", "AllReduce", NULL};
static const char *const collectives[] = {"broadcast", "reduce", "all_gather", "reduce_scatter", "all_reduce"};
static const char *const algorithms[] = {"Tree", "Ring",     "CollNetDirect", "CollNetChain",
                                         "NVLS", "NVLSTree", "PAT",           NULL};
static const char *const protocols[] = {"LL", "LL128", "Simple", NULL};

/* ---- The form of both: "list;function:list;...", where a list is "name,name" or "^name,name" --------------------- */

static ncclResult_t find(const char *variable, const char *const *names, const char *text, size_t length, int *index)
{
    char known[128] = "";
    for (*index = 0; names[*index]; ++*index) {
        if (nccl_word_is(text, length, names[*index])) {
            return ncclSuccess;
        }
        snprintf(known + strlen(known), sizeof known - strlen(known), "%s%s", *index > 0 ? ", " : "", names[*index]);
    }
    return nccl_fail(ncclInvalidUsage, "%s has \"%.*s\" where one of %s must stand; mend it, or unset it", variable,
                     (int)(length < 64 ? length : 64), text, known);
}

/* Up to the next semicolon. */
static ncclResult_t parse_list(const char *variable, const char *const *names, const char *text, unsigned *allowed)
{
    text += strspn(text, " ");
    const bool excludes = *text == '^';
    *allowed = 0;
    for (text += excludes; *text != '\0' && *text != ';'; text += *text == ',') {
        const size_t length = strcspn(text, ",;");
        if (!nccl_word_is(text, length, "")) {
            int index;
            NCCL_TRY(find(variable, names, text, length, &index));
            *allowed |= 1U << index;
        }
        text += length;
    }
    *allowed = excludes ? ~*allowed : *allowed;
    return ncclSuccess;
}

/* Gives each function a bit for each name that it may use. */
static ncclResult_t parse(const char *variable, const char *const *names, const char *text, unsigned allowed[FUNCTIONS])
{
    memset(allowed, 0xff, FUNCTIONS * sizeof *allowed);
    for (const char *entry = text; *entry != '\0'; entry += strcspn(entry, ";"), entry += *entry == ';') {
        const size_t head = strcspn(entry, ":;");
        if (entry[head] == ':') {
            int function;
            NCCL_TRY(find(variable, functions, entry, head, &function));
            NCCL_TRY(parse_list(variable, names, entry + head + 1, &allowed[function]));
        } else if (nccl_word_is(entry, head, "")) {
            continue;
        } else if (entry == text) {
            NCCL_TRY(parse_list(variable, names, entry, &allowed[0]));
            for (int function = 1; function < FUNCTIONS; function++) {
                allowed[function] = allowed[0];
            }
        } else {
            return nccl_fail(ncclInvalidUsage,
                             "%s has an entry after its first that names no function; write it as in "
                             "\"%s;AllReduce:%s\"",
                             variable, names[0], names[1]);
        }
    }
    return ncclSuccess;
}

/* ---- Their meanings --------------------------------------------------------------------------------------------- */

/* Those that NCCL has for a function. */
static unsigned algorithms_of(int function)
{
    const unsigned for_pieces = 1 << RING | 1 << PAT | 1 << NVLS | 1 << COLLNET_DIRECT;
    return function == ALL_REDUCE ? (1U << PAT) - 1 : function >= ALL_GATHER ? for_pieces : 1 << RING;
}

/* A list restricts a function only if it forbids a ring, or allows a ring and nothing of fewer rounds. So "^NVLS" and
 * "Ring,Tree" leave the choice to the cost model. */
static bool is_restricted(unsigned allowed)
{
    const unsigned shallow = 1 << TREE | 1 << PAT;
    return (allowed & 1 << RING) == 0 || (allowed & shallow) == 0;
}

static void write_algorithms(char *list, size_t capacity, int function, unsigned allowed)
{
    static const struct {
        const char *name;
        unsigned stands_for;
    } patterns[] = {
        {"ring", 1 << RING},
        {"direct", 1 << NVLS | 1 << COLLNET_DIRECT},
        /* NCCL's trees keep the full bandwidth, as only the second of these does. */
        {"tree", 1 << TREE | 1 << NVLS_TREE | 1 << COLLNET_CHAIN},
        {"logarithmic", 1 << TREE | 1 << NVLS_TREE | 1 << COLLNET_CHAIN | 1 << PAT},
    };
    for (size_t index = 0; index < sizeof patterns / sizeof *patterns; index++) {
        const size_t length = strlen(list);
        if ((patterns[index].stands_for & allowed) != 0) {
            snprintf(list + length, capacity - length, "%s%s:%s", length > 0 ? "," : "", collectives[function],
                     patterns[index].name);
        }
    }
}

void nccl_translate_algorithms(nccl_reading *reading, const char *text)
{
    unsigned allowed[FUNCTIONS];
    reading->result = parse(reading->variable, algorithms, text, allowed);
    if (reading->result != ncclSuccess) {
        return;
    }
    char list[sizeof *reading->values] = "";
    bool forbids_multicast = false;
    for (int function = 0; function < FUNCTIONS; function++) {
        const unsigned usable = allowed[function] & algorithms_of(function);
        if (is_restricted(allowed[function])) {
            write_algorithms(list, sizeof list, function, usable);
        }
        forbids_multicast |= function >= ALL_GATHER && (usable & (1 << NVLS | 1 << NVLS_TREE)) == 0;
    }
    if (forbids_multicast) {
        nccl_reading_offer(reading, "COVEY_MULTICAST", "off");
        nccl_reading_excuse(reading, ""); /* the rest of it may count */
    }
    if (list[0] != '\0') {
        nccl_reading_offer(reading, "COVEY_ALGORITHM", list);
    }
}

/* Flags in the data are to Covey what LL and LL128 are to NCCL, and staging what Simple is. One limit divides them for
 * all functions. Staging serves any size, so it is what remains when functions differ. */
void nccl_translate_protocols(nccl_reading *reading, const char *text)
{
    unsigned allowed[FUNCTIONS];
    reading->result = parse(reading->variable, protocols, text, allowed);
    if (reading->result != ncclSuccess) {
        return;
    }
    bool forbids_flags = false;
    bool forbids_staging = false;
    for (int function = 0; function < FUNCTIONS; function++) {
        forbids_flags |= (allowed[function] & (1 << LL | 1 << LL128)) == 0;
        forbids_staging |= (allowed[function] & 1 << SIMPLE) == 0;
    }
    if (forbids_flags || forbids_staging) {
        nccl_reading_offer(reading, "COVEY_GPU_SMALL_LIMIT", forbids_flags ? "1" : "1G");
    }
}

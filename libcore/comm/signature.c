/* Comparing signatures, and describing how they differ. */
#include "comm/signature.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/types.h"
#include "comm/call.h"

_Static_assert(sizeof(covey_signature) == 3 * sizeof(uint64_t), "a signature is hashed and compared as three words");

enum { MOST_SIDES_SHOWN = 6 };

/* The fields in which some ranks differ. Only those are worth a reader's attention. */
typedef struct differences {
    bool verb, op, root, memory, copy_engine, fused, rest, tuner;
} differences;

typedef struct text {
    char bytes[1800];
    size_t used;
} text;

/* What a call for a model keeps in its signature (covey_model_terms). NULL where it keeps nothing worth showing. */
typedef struct nouns {
    const char *count, *width, *number, *detail;
    bool detail_is_type;
    const char *hashed; /* what a difference in the checksum alone means */
} nouns;

static const nouns model_nouns[COVEY_VERB_COUNT] = {
    [COVEY_VERB_ALL_REDUCE_RMS_NORM] = {"tokens", "hidden", NULL, NULL, false, "arguments"},

    [COVEY_VERB_ALL_TO_ALL_DYNAMIC] = {"capacity", "width", NULL, NULL, false, "arguments"},

    [COVEY_VERB_DISPATCH] = {"capacity", "hidden", "experts", "top-k", false, "max_tokens or scales"},
    [COVEY_VERB_COMBINE] = {"capacity", "hidden", "experts", "top-k", false, "max_tokens, scales or input type"},

    [COVEY_VERB_ALL_REDUCE_NARROW] = {"count", NULL, NULL, "wire", true, "op"},
    [COVEY_VERB_REDUCE_SCATTER_NARROW] = {"count", NULL, NULL, "wire", true, "op and counts"},

    [COVEY_VERB_ALL_GATHER_LIST] = {"count", "arrays", NULL, NULL, false, "sizes"},
    [COVEY_VERB_REDUCE_SCATTER_LIST] = {"count", "arrays", NULL, NULL, false, "sizes and op"},

    [COVEY_VERB_RESHARD] = {"count", "source ranks", "target ranks", NULL, false, "shape and shardings"},
};

const char *covey_verb_count_noun(covey_verb verb)
{
    return COVEY_VERB_IS_MODEL(verb) ? model_nouns[verb].count : NULL;
}

const char *covey_verb_name(covey_verb verb)
{
#define VERB_NAME(suffix, name) name,
    static const char *const names[] = {COVEY_VERBS(VERB_NAME)};
#undef VERB_NAME
    return (unsigned)verb < COVEY_VERB_COUNT ? names[verb] : "a collective";
}

uint64_t covey_signature_hash(const covey_signature *signature)
{
    uint64_t words[3];
    memcpy(words, signature, sizeof words);
    return covey_hash_add(covey_hash_add(covey_hash_add(0, words[0]), words[1]), words[2]);
}

void covey_signature_fuse(covey_signature *first, const covey_signature *next)
{
    first->rest = covey_hash_add(first->rest, covey_signature_hash(next));
    first->fused++;
}

COVEY_PRINTF(2, 3) static void append(text *out, const char *format, ...)
{
    const size_t room = sizeof out->bytes - out->used;
    va_list arguments;
    va_start(arguments, format);
    const int length = vsnprintf(out->bytes + out->used, room, format, arguments);
    va_end(arguments);
    if (length > 0) {
        out->used += (size_t)length < room ? (size_t)length : room - 1;
    }
}

static bool are_equal(const covey_signature *a, const covey_signature *b)
{
    return a != NULL && b != NULL && memcmp(a, b, sizeof *a) == 0;
}

static bool has_root(int verb)
{
    return verb == COVEY_VERB_REDUCE || verb == COVEY_VERB_BROADCAST || verb == COVEY_VERB_GATHER ||
           verb == COVEY_VERB_SCATTER;
}

static differences compare(const covey_signature *usual, const covey_signature *const *signatures, int size)
{
    differences found = {0};
    for (int rank = 0; rank < size; rank++) {
        const covey_signature *other = signatures[rank];
        if (other == NULL) {
            continue;
        }
        covey_signature but_for_rest = *other;
        const uint64_t width = COVEY_VERB_IS_MODEL(other->verb) ? UINT32_MAX : 0;
        but_for_rest.rest = (usual->rest & ~width) | (other->rest & width);
        covey_signature but_for_tuner = but_for_rest;
        but_for_tuner.flags ^= (other->flags ^ usual->flags) & COVEY_SIGNATURE_TUNED;
        const bool is_tuned = ((other->flags | usual->flags) & COVEY_SIGNATURE_TUNED) != 0;
        found.tuner |= is_tuned && !are_equal(other, usual) && are_equal(&but_for_tuner, usual);
        found.verb |= other->verb != usual->verb;
        found.op |= other->op != usual->op;
        found.root |= other->root != usual->root;
        found.memory |= ((other->flags ^ usual->flags) & COVEY_SIGNATURE_GPU) != 0;
        found.copy_engine |= ((other->flags ^ usual->flags) & COVEY_SIGNATURE_COPY_ENGINE) != 0;
        found.fused |= other->fused != usual->fused;
        found.rest |= other->rest != usual->rest && are_equal(&but_for_rest, usual);
    }
    return found;
}

static void describe_data(text *out, const covey_signature *signature, const differences *differ)
{
    const char *type = covey_type_name((covey_type)signature->type);
    const char *op = covey_builtin_op_name((covey_op)signature->op);
    type = type != NULL ? type : "elements";
    if ((signature->flags & COVEY_SIGNATURE_UNEVEN) == 0) {
        append(out, " %llu %s", signature->count, type);
    } else if (signature->verb == COVEY_VERB_ALL_TO_ALL) {
        append(out, " uneven counts of %s", type);
    } else {
        append(out, " uneven counts that add up to %llu %s", signature->count, type);
    }
    if (signature->op == COVEY_SIGNATURE_CUSTOM_OP && (differ->op || differ->rest)) {
        append(out, " and a custom op");
    } else if (differ->op && signature->verb <= COVEY_VERB_REDUCE_SCATTER && op != NULL) {
        append(out, " and op %s", op);
    }
    if (differ->root && has_root(signature->verb)) {
        append(out, " and root %u", signature->root);
    }
}

static void describe_model(text *out, const covey_signature *signature)
{
    const nouns *words = &model_nouns[signature->verb];
    const char *type = covey_type_name((covey_type)signature->type);
    const char *second_type = words->detail_is_type ? covey_type_name((covey_type)signature->op) : NULL;
    const char *const names[] = {words->count, words->width, words->number, words->detail};
    const unsigned long long values[] = {signature->count, (uint32_t)signature->rest, signature->root, signature->op};
    append(out, " %s", type != NULL ? type : "elements");
    int shown = 0;
    for (int index = 0; index < 4; index++) {
        if (names[index] != NULL && index == 3 && second_type != NULL) {
            append(out, "%s%s %s", shown++ == 0 ? " (" : ", ", names[index], second_type);
        } else if (names[index] != NULL) {
            append(out, "%s%s %llu", shown++ == 0 ? " (" : ", ", names[index], values[index]);
        }
    }
    append(out, "%s", shown != 0 ? ")" : "");
}

static void describe(text *out, const covey_signature *signature, const differences *differ)
{
    const bool has_data = COVEY_VERB_HAS_DATA(signature->verb);
    if (signature->verb == COVEY_VERB_KERNEL) {
        append(out, " launched a kernel of %llu blocks", signature->count);
    } else if (differ->verb || !has_data) {
        append(out, " called %s%s", covey_verb_name((covey_verb)signature->verb), has_data ? " with" : "");
    } else {
        append(out, " passed");
    }
    if (COVEY_VERB_IS_MODEL(signature->verb)) {
        describe_model(out, signature);
    } else if (has_data) {
        describe_data(out, signature, differ);
    } else if (signature->count != 0 && !differ->verb && signature->verb != COVEY_VERB_KERNEL) {
        append(out, " with %llu", signature->count);
    }
    if (differ->memory) {
        append(out, " on %s memory", (signature->flags & COVEY_SIGNATURE_GPU) != 0 ? "GPU" : "host");
    }
    if (differ->copy_engine) {
        append(out, " %s the copy engine", (signature->flags & COVEY_SIGNATURE_COPY_ENGINE) != 0 ? "with" : "without");
    }
    if (signature->fused != 0 && (differ->fused || differ->rest)) {
        append(out, " in a group with %u more", signature->fused);
    } else if (differ->fused) {
        append(out, " alone");
    }
    if (differ->rest) {
        append(out, " (checksum %04x)", (unsigned)(signature->rest >> 48));
    }
}

/* Lists the ranks that agree with `leader`, unless a lower rank does: each side is listed by its lowest rank. */
static int list_side(const covey_signature *const *signatures, int size, int leader, int *ranks)
{
    int count = 0;
    for (int rank = 0; rank < size; rank++) {
        if (!are_equal(signatures[rank], signatures[leader])) {
            continue;
        }
        if (rank < leader) {
            return 0;
        }
        ranks[count++] = rank;
    }
    return count;
}

static const covey_signature *find_majority(const covey_signature *const *signatures, int size, int *ranks)
{
    const covey_signature *usual = NULL;
    int most = 0;
    for (int leader = 0; leader < size; leader++) {
        const int count = list_side(signatures, size, leader, ranks);
        if (count > most) {
            most = count;
            usual = signatures[leader];
        }
    }
    return usual;
}

static void describe_sides(text *out, const covey_comm *comm, const covey_signature *usual,
                           const covey_signature *const *signatures, int *ranks)
{
    const int size = covey_comm_size(comm);
    const differences differ = compare(usual, signatures, size);
    int shown = 0;
    for (int leader = 0; leader < size; leader++) {
        const int count = list_side(signatures, size, leader, ranks);
        if (count == 0) {
            continue;
        }
        if (shown == MOST_SIDES_SHOWN) {
            append(out, ", and more ranks differ");
            break;
        }
        char names[160];
        covey_outer_ranks(comm, ranks, count);
        append(out, "%s%s", shown++ == 0 ? "" : ", ", covey_format_ranks(names, sizeof names, ranks, count));
        describe(out, signatures[leader], &differ);
    }
    if (differ.fused) {
        append(out, "; all ranks must group their collectives alike");
    } else if (differ.rest && COVEY_VERB_IS_MODEL(usual->verb)) {
        const char *hashed = model_nouns[usual->verb].hashed;
        append(out, "; all ranks must pass the same %s", hashed != NULL ? hashed : "arguments");
    } else if (differ.rest && usual->fused != 0) {
        append(out, "; the group's later calls, uneven counts or custom ops differ");
    } else if (usual->verb == COVEY_VERB_KERNEL && !differ.verb) {
        append(out, "; all ranks must launch one kernel with one grid");
    } else if (differ.rest && usual->op == COVEY_SIGNATURE_CUSTOM_OP) {
        append(out, "; all ranks must pass the same custom op, with one name, source and types%s",
               (usual->flags & COVEY_SIGNATURE_UNEVEN) != 0 ? ", and the same counts" : "");
    } else if (differ.rest && (usual->flags & COVEY_SIGNATURE_UNEVEN) != 0) {
        append(out, "; all ranks must pass the same counts");
    }
    if (differ.tuner) {
        append(out, "; a tuner plugin must give all ranks the same answer");
    }
}

covey_status covey_signature_mismatch(const covey_comm *comm, uint64_t number, const covey_signature *const *signatures)
{
    const int size = covey_comm_size(comm);
    int *ranks = malloc((size_t)size * sizeof *ranks);
    const covey_signature *usual = ranks != NULL ? find_majority(signatures, size, ranks) : NULL;
    if (usual == NULL) {
        free(ranks);
        return covey_fail(COVEY_ERROR_MISMATCH, "call #%" PRIu64 " disagrees between the ranks", number);
    }
    text sides = {.used = 0};
    describe_sides(&sides, comm, usual, signatures, ranks);

    int blamed = 0;
    for (int rank = 0; rank < size; rank++) {
        if (signatures[rank] != NULL && !are_equal(signatures[rank], usual)) {
            ranks[blamed++] = covey_outer_rank(comm, rank);
        }
    }
    char call[64];
    covey_call_name(comm, (covey_verb)usual->verb, number, (usual->flags & COVEY_SIGNATURE_GPU) != 0, call,
                    sizeof call);
    const covey_status status =
        covey_fail_ranks(COVEY_ERROR_MISMATCH, ranks, blamed, "%s disagrees: %s", call, sides.bytes);
    free(ranks);
    return status;
}

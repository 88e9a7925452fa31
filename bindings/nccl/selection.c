/* A selection is a union (",") of intersections ("+") of prefixes of names, each of which "^" may negate. Blanks and
 * letter case do not count. */
#include "selection.h"

#include <string.h>
#include <strings.h>

#define BLANKS " \t\r\n"

enum {
    ALL_REDUCE = 1 << NCCL_VERB_ALL_REDUCE,
    ALL_GATHER = 1 << NCCL_VERB_ALL_GATHER,
    REDUCE_SCATTER = 1 << NCCL_VERB_REDUCE_SCATTER,
    UNROOTED = ALL_REDUCE | ALL_GATHER | REDUCE_SCATTER,
    RINGS = UNROOTED | 1 << NCCL_VERB_BROADCAST | 1 << NCCL_VERB_REDUCE
};

static const struct {
    const char *name;
    int verbs;
} algorithms[] = {
    {"collnet_chain_simple", ALL_REDUCE},
    {"collnet_direct_simple", UNROOTED},
    {"nvls_simple", UNROOTED},
    {"nvlstree_simple", ALL_REDUCE},
    {"pat_simple", ALL_GATHER | REDUCE_SCATTER},
    {"ring_ll", RINGS},
    {"ring_ll128", RINGS},
    {"ring_simple", RINGS},
    {"symk_agxll_r", ALL_REDUCE},
    {"symk_agxllmc_r", ALL_REDUCE},
    {"symk_ld", REDUCE_SCATTER},
    {"symk_ldmc", REDUCE_SCATTER},
    {"symk_ll", ALL_GATHER | REDUCE_SCATTER},
    {"symk_llmc", ALL_GATHER},
    {"symk_raila2a_lsald", REDUCE_SCATTER},
    {"symk_raila2a_lsaldmc", REDUCE_SCATTER},
    {"symk_railring_lsastmc", ALL_GATHER},
    {"symk_rsxld_agxst", ALL_REDUCE},
    {"symk_rsxldmc_agxstmc", ALL_REDUCE},
    {"symk_rsxtmald_agxtmast", ALL_REDUCE},
    {"symk_st", ALL_GATHER},
    {"symk_stmc", ALL_GATHER},
    {"symk_tmald", REDUCE_SCATTER},
    {"symk_tmast", ALL_GATHER},
    {"symk_tmastmc", ALL_GATHER},
    {"tree_ll", ALL_REDUCE},
    {"tree_ll128", ALL_REDUCE},
    {"tree_simple", ALL_REDUCE},
};

enum { COUNT = sizeof algorithms / sizeof *algorithms, LONGEST_WORD = 31 };

#define EVERY ((UINT64_C(1) << COUNT) - 1)

/* Takes the text up to the next separator, without blanks. One that is cut to fit is still longer than any name. */
static void take_word(const char **text, char word[LONGEST_WORD + 1])
{
    size_t length = 0;
    for (; **text && **text != ',' && **text != '+'; ++*text) {
        if (!strchr(BLANKS, **text) && length < LONGEST_WORD) {
            word[length++] = **text;
        }
    }
    word[length] = '\0';
}

/* A bit for each algorithm that the word leaves, and none if it is unknown. */
static uint64_t match(const char *word)
{
    const char *prefix = word + (*word == '^');
    uint64_t set = 0;
    for (int index = 0; *prefix && index < COUNT; index++) {
        set |= (uint64_t)(strncasecmp(algorithms[index].name, prefix, strlen(prefix)) == 0) << index;
    }
    return set && *word == '^' ? EVERY & ~set : set;
}

static uint64_t take_intersection(const char **text)
{
    uint64_t set = EVERY;
    bool has_word = false;
    for (;; ++*text) {
        char word[LONGEST_WORD + 1];
        take_word(text, word);
        if (*word) {
            set &= match(word);
            has_word = true;
        }
        if (**text != '+') {
            return has_word ? set : 0;
        }
    }
}

bool nccl_selection_allows(const char *text, nccl_verb verb)
{
    uint64_t set = 0;
    while (*(text += strspn(text, "," BLANKS))) {
        const uint64_t term = take_intersection(&text);
        if (!term) {
            return false;
        }
        set |= term;
    }
    for (int index = 0; index < COUNT; index++) {
        if ((set >> index & 1) && (algorithms[index].verbs >> verb & 1)) {
            return true;
        }
    }
    return false;
}

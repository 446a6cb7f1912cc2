/* A small library with a little of all that is read from one: the seed of the fuzz target `elf`. */

extern long outside(void *, long);

long leaf(long n) { return n + 1; }

long saves_registers(long n) { return n < 0 ? 0 : outside(0, n) * outside(0, n + 1) + n; }

long tail_call(long n) { return outside(0, n); }

long grows(long n) { return outside(__builtin_alloca(n), n) + 1; }

long realigns(long n) {
    _Alignas(64) char fixed[64];
    return outside(fixed, outside(__builtin_alloca(n), n)) + 1;
}

static long through_table(long n) { return outside(&n, n) + 2; }
long (*table[])(long) = {through_table};

static void *choose(void) { return through_table; }
long chosen(long) __attribute__((ifunc("choose")));

long in_cpp(long) __asm__("_ZN4shop4CartISt6vectorIiSaIiEEE3addEPKcS3_");
long in_cpp(long n) { return n * 3; }

long in_rust(long) __asm__("_RNvMNtCs1234_4shop4cartNtB2_4Cart5total");
long in_rust(long n) { return n * 5; }

const char *enif_make_atom(void) { return "ruby 3.4.8 (2025-"; }

int rb_during_gc(void) { return 1; }
int rb_gc_count(void) { return 2; }

__attribute__((section(".gnu_debuglink"))) const char debug_link[12] = "program";

from pruning.timing.timer import name_cpu


def test_processors_that_a_virtual_machine_names_alike_are_told_apart():
    older, newer = (f"model name\t: AMD EPYC\nflags\t\t: fpu avx avx2{more}\n" for more in ("", " avx512f"))

    assert name_cpu(older) == "AMD EPYC with AVX2"
    assert name_cpu(newer) == "AMD EPYC with AVX-512"
    assert name_cpu("model name\t: Plain\nflags\t\t: fpu\n") == "Plain"

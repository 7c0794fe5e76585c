licenses(["notice"])

py_library(
    name = "pallas_kernels",
    srcs = glob(["pallas_kernels/**/*.py"]),
    imports = ["."],
)

py_library(
    name = "jtile",
    srcs = glob(
        ["jtile/**/*.py"],
        exclude = ["jtile/nn/**"],
    ),
    visibility = ["//visibility:public"],
    deps = [":pallas_kernels"],
)

py_library(
    name = "nn",
    srcs = glob(["jtile/nn/**/*.py"]),
    visibility = ["//visibility:public"],
    deps = [":jtile"],
)

py_library(
    name = "benchmark_lib",
    srcs = glob([
        "benchmarks/*.py",
        "examples/**/*.py",
    ]),
    deps = [":nn"],
)

[
    py_binary(
        name = "benchmark_" + name,
        srcs = ["benchmarks/%s.py" % name],
        main = "benchmarks/%s.py" % name,
        deps = [":benchmark_lib"],
    )
    for name in ["compare", "curves", "decoding", "demo", "fallbacks", "fit_costs", "models", "moe", "overheads", "porting", "recurrent", "run", "scaling", "time_plans"]
]

py_library(
    name = "test_lib",
    testonly = True,
    srcs = glob([
        "examples/**/*.py",
        "tests/**/*.py",
    ]),
    data = glob([
        "*.md",
        "benchmarks/*.csv",
        "docs/*.md",
        "tests/data/*",
    ]),
    deps = [":benchmark_lib"],
)

[
    py_test(
        name = source.removesuffix(".py"),
        size = "large",
        srcs = ["tests/main.py"],
        args = [source.removesuffix(".py").replace("/", ".")],
        main = "tests/main.py",
        deps = [":test_lib"],
    )
    for source in glob(["tests/**/*_test.py"])
]

cc_library(name = "ops_testutil", srcs = ["ops_testutil.cc"])

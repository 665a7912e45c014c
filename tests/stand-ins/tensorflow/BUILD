exports_files(["VERSION", "abi.h"])

int ops_testutil;

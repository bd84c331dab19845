shardscope_test(test_support SOURCES test_support.cpp)

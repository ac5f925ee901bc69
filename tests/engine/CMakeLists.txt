firstdiff_test(engine_test
  SOURCES forward_test.cpp rig.cpp sequences_test.cpp
  PRIVATE engine_cuda-sim models)

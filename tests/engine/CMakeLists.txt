firstdiff_test(engine_test
  SOURCES blocks_test.cpp faults_test.cpp forward_test.cpp fusion_test.cpp kernels_test.cpp products_test.cpp
    quantised_test.cpp
    rig.cpp sequences_test.cpp shapes_test.cpp
  PRIVATE models mutant_cuda-sim reference)

# The python3 on the path may be a virtual environment without NumPy. `./dev test` gives the system's one NumPy.
set(python python3)
execute_process(COMMAND ${python} -c "import numpy" RESULT_VARIABLE lacks_numpy OUTPUT_QUIET ERROR_QUIET)
if(lacks_numpy)
  set(python /usr/bin/python3)
endif()

foreach(suite TheEngine CorrectEngines LongContext Bugs Sweep TrainedModel QuantisedArithmetic QuantisedWeights
    PlantedBugs LongSteps)
  set(module test_second_engine)
  if(suite MATCHES "^Quantised")
    set(module test_quantised)
  elseif(suite STREQUAL PlantedBugs)
    set(module test_corpus)
  elseif(suite STREQUAL LongSteps)
    set(module test_long)
  endif()
  add_test(NAME SecondEngine.${suite}
    COMMAND ${python} -B -m unittest ${module}.${suite} WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
  set_tests_properties(SecondEngine.${suite} PROPERTIES TIMEOUT 900 SKIP_REGULAR_EXPRESSION "skipped=1"
    ENVIRONMENT "FIRSTDIFF_PROGRAM=$<TARGET_FILE:firstdiff>;OPENBLAS_NUM_THREADS=1")
endforeach()

# Installs BUILD under WORK, builds EXAMPLES against that, and judges them with and without their bug.

function(run expected_status)
  execute_process(COMMAND ${ARGN} RESULT_VARIABLE status OUTPUT_VARIABLE output ERROR_VARIABLE errors)
  if(NOT status STREQUAL expected_status)
    message(FATAL_ERROR "${ARGN}\nended with ${status}, not ${expected_status}:\n${output}${errors}")
  endif()
  set(output "${output}" PARENT_SCOPE)
endfunction()

function(expect_bug step)
  run(1 ${prefix}/bin/firstdiff ${ARGN} --json)
  foreach(key step layer stage cause)
    string(JSON value GET "${output}" first ${key})
    list(APPEND found ${value})
  endforeach()
  if(NOT found STREQUAL "${step};2;q_rope;rope_position")
    message(FATAL_ERROR "${ARGN}\nnamed ${found}")
  endif()
endfunction()

# The package must work from wherever it is moved to.
set(prefix "${WORK}/moved préfix")
set(out ${WORK}/examples)
file(REMOVE_RECURSE ${WORK})
run(0 ${CMAKE_COMMAND} --install ${BUILD} --prefix ${WORK}/prefix --component sdk)
file(RENAME ${WORK}/prefix ${prefix})

run(0 ${CMAKE_COMMAND} -S ${EXAMPLES} -B ${out} -G ${GENERATOR} -DCMAKE_PREFIX_PATH=${prefix})
run(0 ${CMAKE_COMMAND} --build ${out})
run(0 ${CMAKE_CTEST_COMMAND} --test-dir ${out} --output-on-failure --no-tests=error)

run(0 ${out}/llama-dump ${out}/model ${out}/dump --bug)
expect_bug(1 check --model ${out}/model ${out}/dump)
expect_bug(2 run --model tiny:llama --engine ${out}/llama-plugin.so --fault decode-position)
file(REMOVE_RECURSE ${WORK})

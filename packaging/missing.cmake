# Stops the build because `what` is missing. The message's fix needs no checkout, since a user who
# installs with pip has none.
function(stop_for_missing what)
  file(STRINGS ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/build-packages.txt packages)
  list(JOIN packages " " packages)
  message(FATAL_ERROR "moiety cannot be built without ${what}. On Debian or Ubuntu, run as root:\n"
                      " apt-get install ${packages}\n"
                      "For runs under mpiexec, add libopenmpi-dev or libmpich-dev.")
endfunction()

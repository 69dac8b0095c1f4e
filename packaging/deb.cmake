# Computes the .deb's dependencies while CPack runs. CPack's own search would also include the
# dependencies of the optional modules.
execute_process(COMMAND dpkg-shlibdeps -O ../moiety ../libmoiety.so
                WORKING_DIRECTORY ${CPACK_MOIETY_BUILD}/packaging
                RESULT_VARIABLE status OUTPUT_VARIABLE found ERROR_VARIABLE why)
if(NOT found MATCHES "shlibs:Depends=([^\n]+)")
  message(FATAL_ERROR "dpkg-shlibdeps, of the package dpkg-dev, failed: ${status}\n${why}")
endif()
set(CPACK_DEBIAN_PACKAGE_DEPENDS ${CMAKE_MATCH_1})

set(CPACK_DEBIAN_PACKAGE_MAINTAINER moiety)
if(DEFINED ENV{DEBFULLNAME} AND DEFINED ENV{DEBEMAIL})
  set(CPACK_DEBIAN_PACKAGE_MAINTAINER "$ENV{DEBFULLNAME} <$ENV{DEBEMAIL}>")
endif()

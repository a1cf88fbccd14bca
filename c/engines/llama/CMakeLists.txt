# A module that ggml loads. It finds ggml in the program, so it is built without any of llama.cpp.
add_library(ggml-turboquant MODULE
  attention.c backend.c buffer.c device.c files.c fit.c graph.c history.c host/checks.c host/host.c
  identity.c kept.c layer.c mapping.c masks.c measure.c models.c nodes.c report.c state.c tensors.c
  widths.c)
target_link_libraries(ggml-turboquant PRIVATE turboquant m ${CMAKE_DL_LIBS})
tq_set_options(ggml-turboquant)
set_target_properties(ggml-turboquant PROPERTIES
  INSTALL_RPATH "$<IF:$<BOOL:${APPLE}>,@loader_path,$ORIGIN>")
install(TARGETS ggml-turboquant LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})

# `turboquant-c llama --source` compiles these against the user's tree.
set(destination share/turboquant/llama.cpp)
foreach(file calls.h describe.c layouts.h types.h)
  configure_file(host/${file} ${PROJECT_BINARY_DIR}/${destination}/${file} COPYONLY)
  install(FILES host/${file} DESTINATION ${destination})
endforeach()

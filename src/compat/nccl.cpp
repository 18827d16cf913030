// libnccl.so.2.
#include "api/functions.hpp"

#define TUTTI_DROP_IN(name, parameters, function) TUTTI_FORWARD_TO(tuttiNcclEntries, name, parameters)
TUTTI_NCCL_FUNCTIONS(TUTTI_DROP_IN)

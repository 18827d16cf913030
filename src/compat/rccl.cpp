// librccl.so.1.
#include "api/functions.hpp"

#define TUTTI_DROP_IN(name, parameters, function) TUTTI_FORWARD_TO(tuttiRcclEntries, name, parameters)
TUTTI_NCCL_FUNCTIONS(TUTTI_DROP_IN)
TUTTI_RCCL_FUNCTIONS(TUTTI_DROP_IN)

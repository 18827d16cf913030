-- The LuaJIT module on two CPU ranks, which one thread calls in turn.
local ffi = require("ffi")
local nccl = require("nccl")

local comms = nccl.init_all(2)
assert(#comms == 2 and comms[2].rank == 1 and comms[2].size == 2 and comms[2].device == 0)

-- Rank 0 gives {1, 2} and rank 1 {10, 20}. `wanted` is each rank's output, which starts as zeros.
local function check(name, wanted, call)
  for type, element in pairs({ char = "int8_t", int = "int", float = "float", double = "double", int64 = "int64_t" }) do
    local inputs = { ffi.new(element .. "[2]", 1, 2), ffi.new(element .. "[2]", 10, 20) }
    local outputs = { ffi.new(element .. "[2]"), ffi.new(element .. "[2]") }
    for i, comm in ipairs(comms) do
      call(comm, inputs[i], outputs[i], type)
    end
    local got = {}
    for i, output in ipairs(outputs) do
      got[i] = tonumber(output[0]) .. " " .. tonumber(output[1])
    end
    got = table.concat(got, ", ")
    assert(got == wanted, ("%s of %s gave %s, not %s"):format(name, type, got, wanted))
  end
end

check("all_reduce", "11 22, 11 22", function(c, from, to, type) c:all_reduce(from, to, 2, type) end)
check("reduce", "0 0, 10 40", function(c, from, to, type) c:reduce(from, to, 2, type, "prod", 1) end)
check("reduce_scatter", "10 0, 20 0", function(c, from, to, type) c:reduce_scatter(from, to, 1, type, "max") end)
check("all_gather", "1 10, 1 10", function(c, from, to, type) c:all_gather(from, to, 1, type) end)
check("gather", "1 10, 0 0", function(c, from, to, type) c:gather(from, to, 1, type, 0) end)
check("scatter", "10 0, 20 0", function(c, from, to, type) c:scatter(from, to, 1, type, 1) end)
check("all_to_all", "1 10, 2 20", function(c, from, to, type) c:all_to_all(from, to, 1, type) end)
check("broadcast", "10 20, 10 20", function(c, from, to, type)
  ffi.copy(to, from, ffi.sizeof(from))
  c:broadcast(to, 2, type, 1)
end)

local function refused(words, call, ...)
  local passed, message = pcall(call, ...)
  assert(not passed and message:find(words, 1, true), ("wanted '%s', got %s"):format(words, message))
end

local comm, buffer = comms[1], ffi.new("float[2]")
refused("unknown type bool", comm.all_reduce, comm, buffer, buffer, 1, "bool")
refused("unknown operator avg", comm.all_reduce, comm, buffer, buffer, 1, "float", "avg")
refused("count is 4294967297", comm.all_reduce, comm, buffer, buffer, 2 ^ 32 + 1, "float")
refused("root is out of range", comm.broadcast, comm, buffer, 1, "float", 2)
refused("root is 2", comm.gather, comm, buffer, buffer, 1, "float", 2)
refused("not from nccl.unique_id", nccl.init_rank, 1, "short", 0)
refused("device number", nccl.init_all, { 0, -1 })

comm:destroy()
comm:destroy()
refused("invalid argument", comm.broadcast, comm, buffer, 1, "float", 0)

assert(nccl.init_rank(1, nccl.unique_id(), 0).size == 1)
collectgarbage()

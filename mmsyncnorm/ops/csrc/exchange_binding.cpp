// The part of mmsyncnorm.ops._C that sums over ranks. ops/_C.pyi lists the arguments.
#include "gpu.h"
// Python.h must come first.
#include "cuda/peer_group.h"
#include "shared_sum.h"

namespace mmsyncnorm::python {
namespace {

PyObject* shared_memory_size(Arguments& arguments) {
  return PyLong_FromLongLong(shared_sum::memory_size(int(arguments.integer())));
}

PyObject* sum_in_shared_memory(Arguments& arguments) {
  Arguments fields = arguments.tuple();
  const shared_sum::Group group{fields.address(true), int(fields.integer()), int(fields.integer()),
                                int(fields.integer()), fields.real()};
  const Index tag = arguments.integer();
  double* sums = arguments.address<double>(true);
  const Index size = arguments.integer();
  shared_sum::Outcome outcome;
  {
    ReleasedGil released;
    outcome = shared_sum::sum(group, tag, sums, size, [&] { released.check_signals(); });
  }
  return Py_BuildValue("ii", outcome.status, outcome.rank);
}

struct Peers {
  static constexpr const char* kName = "Peers";
  Owned gpu;  // Outlives the group.
  cuda::PeerGroup group;
};

PyObject* open_peers(Arguments& arguments) {
  PyObject* capsule = arguments.object();
  Gpu& gpu = unwrap<Gpu>(capsule);
  // Every variant has the kernel. Most models need this one anyway.
  const cuda::Module& module = gpu.module_for({Dtype::float32, 4, cuda::Layout::planes, kIdentity});
  return wrap(new Peers{owned(Py_NewRef(capsule)),
                        {gpu.device, module, int(arguments.integer()), int(arguments.integer()),
                         arguments.real(), arguments.address<cuda::PeerReport>(true)}});
}

PyObject* peer_ticket(Arguments& arguments) {
  const cuda::MemoryTicket ticket = unwrap<Peers>(arguments.object()).group.ticket();
  return PyBytes_FromStringAndSize(ticket.bytes, sizeof ticket);
}

PyObject* connect_peers(Arguments& arguments) {
  cuda::PeerGroup& group = unwrap<Peers>(arguments.object()).group;
  PyObject* tickets = arguments.object();
  if (PyBytes_Size(tickets) != group.ranks() * Py_ssize_t(sizeof(cuda::MemoryTicket)))
    throw std::runtime_error("Expected one ticket for each rank.");
  group.connect(reinterpret_cast<const cuda::MemoryTicket*>(PyBytes_AsString(tickets)));
  Py_RETURN_NONE;
}

PyObject* sum_in_peer_memory(Arguments& arguments) {
  const cuda::PeerGroup& group = unwrap<Peers>(arguments.object()).group;
  const auto stream = reinterpret_cast<cuda::Handle>(arguments.integer());
  const Index tag = arguments.integer();
  double* sums = arguments.address<double>();
  const Index size = arguments.integer();
  {
    const ReleasedGil released;
    group.sum(tag, sums, size, stream);
  }
  Py_RETURN_NONE;
}

}  // namespace

PyMethodDef exchange_methods[] = {method<shared_memory_size>("shared_memory_size"),
                                  method<sum_in_shared_memory>("shared_sum"),
                                  method<open_peers>("open_peers"),
                                  method<peer_ticket>("peer_ticket"),
                                  method<connect_peers>("connect_peers"),
                                  method<sum_in_peer_memory>("peer_sum"),
                                  {}};

}  // namespace mmsyncnorm::python

// The checkpoint engine. Tensors cross as addresses and shapes, so it needs none of torch's
// headers.

#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include <cstdio>
#include <cstdlib>
#include <limits>

#include "bindings/bindings.h"
#include "checkpoint/load.h"
#include "checkpoint/loss_guard.h"
#include "checkpoint/save.h"

namespace stepwatch {
namespace {

using namespace checkpoint;
using py::literals::operator""_a;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

char* ToAddress(py::handle number) { return static_cast<char*>(PyLong_AsVoidPtr(number.ptr())); }

// Faster than pybind11's caster, which matters at ten thousand tensors.
Shape ToShape(py::handle sizes) {
  const auto tuple = py::reinterpret_borrow<py::object>(sizes).cast<py::tuple>();
  Shape shape(tuple.size());
  for (size_t d = 0; d < shape.size(); ++d) {
    shape[d] = PyLong_AsLongLong(PyTuple_GET_ITEM(tuple.ptr(), d));
  }
  return shape;
}

// (address, sizes, strides), and the offsets or None.
View ToView(py::handle address, py::handle sizes, py::handle strides, py::handle offsets) {
  View view{ToAddress(address), {.sizes = ToShape(sizes)}, ToShape(strides)};
  view.box.offsets = offsets.is_none() ? Shape(view.strides.size()) : ToShape(offsets);
  return view;
}

// The tuples are described in _core.pyi.
Source ToSource(const py::tuple& leaf) {
  Source source;
  Entry& entry = source.entry;
  entry.path = leaf[0].cast<std::string>();
  if (leaf.size() == 3) {
    source.pickle = leaf[1].cast<std::string>();
    entry.kind = leaf[2].cast<bool>() ? Kind::kEmptyDictionary : Kind::kValue;
    return source;
  }
  entry.dtype = leaf[1].cast<std::string>();
  entry.element_bytes = leaf[2].cast<int32_t>();
  source.gpu = leaf[6].cast<int>();
  source.deferred = leaf[7].cast<bool>();
  if (leaf[8].is_none()) {
    source.view = ToView(leaf[3], leaf[4], leaf[5], py::none());
    entry.shape = source.view.box.sizes;
    return source;
  }
  const auto share = leaf[8].cast<py::tuple>();
  source.view = ToView(leaf[3], leaf[4], leaf[5], share[4]);
  entry.team = share[0].cast<uint64_t>();
  source.replica = share[1].cast<int32_t>();
  source.writers = share[2].cast<int32_t>();
  entry.shape = share[3].is_none() ? source.view.box.sizes : ToShape(share[3]);
  return source;
}

Streams ToStreams(const py::dict& handles) {
  Streams streams;
  for (const auto [index, handle] : handles) {
    streams[index.cast<int>()] = {&Gpu::Get(index.cast<int>()), ToAddress(handle)};
  }
  return streams;
}

Destination ToDestination(const std::filesystem::path& folder, bool is_root, uint64_t token,
                          int64_t serial, int64_t step, int32_t rank, int32_t world_size,
                          int64_t keep, int64_t keep_every, const std::vector<std::string>& damaged,
                          bool is_spool) {
  Destination to{folder, folder, token,      serial,
                 step,   rank,   world_size, {keep, keep_every, damaged}};
  if (is_root) {
    to.staging /= Folder{serial, step, Folder::State::kPartial}.Name();
    to.folder /= Folder{serial, step}.Name();
  }
  to.is_spool = is_spool;
  if (is_spool) to.staging = to.folder;
  return to;
}

void BindErrors(py::module_& module) {
  static const py::handle failed =
      py::exception<Error>(module, "CheckpointError", PyExc_RuntimeError).release();
  static const py::handle damaged =
      py::exception<Damaged>(module, "DamagedCheckpoint", failed).release();
  // Paths in the message need not be valid UTF-8.
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      if (thrown) std::rethrow_exception(std::move(thrown));
    } catch (const Damaged& error) {
      py::set_error(damaged, ToText(error.what()));
    } catch (const Error& error) {
      py::set_error(failed, ToText(error.what()));
    }
  });
}

void BindSaving(py::module_& module) {
  module.attr("SMALLEST_ARENA") = 4 * kPieceBytes;
  py::class_<Arena, std::shared_ptr<Arena>>(module, "Arena")
      .def(py::init<int64_t>())
      .def_property_readonly("is_mapped", &Arena::is_mapped)
      .def_property_readonly("bytes", &Arena::bytes);
  py::class_<Layout, std::shared_ptr<Layout>>(module, "Layout")
      .def(py::init([](const py::list& leaves, int32_t rank) {
        std::vector<Source> sources;
        sources.reserve(leaves.size());
        for (const py::handle leaf : leaves) sources.push_back(ToSource(leaf.cast<py::tuple>()));
        return std::make_shared<Layout>(std::move(sources), rank);
      }))
      .def_readonly("bytes", &Layout::bytes);
  py::class_<Destination>(module, "Destination")
      .def(py::init(&ToDestination), "folder"_a, "is_root"_a, "token"_a, "serial"_a, "step"_a,
           "rank"_a, "world_size"_a, "keep"_a = 0, "keep_every"_a = 0,
           "damaged"_a = std::vector<std::string>(), "is_spool"_a = false)
      .def_readonly("folder", &Destination::folder)
      .def_readonly("step", &Destination::step)
      .def_readonly("captured_ns", &Destination::captured_ns)
      .def("guard_against_nan",
           [](const Destination& to) {
             LossGuard::OfProcess().Saving(to.folder.parent_path(), to.serial, to.captured_ns);
           })
      .def("abandon", [](const Destination& to, const py::str& reason) {
        Committer(to).Abandon(ToBytes(reason));
      });
  py::class_<Save, std::shared_ptr<Save>>(module, "Save")
      .def(py::init([](std::shared_ptr<Layout> layout, std::shared_ptr<Arena> arena,
                       const py::dict& handles, const Destination& to, int threads,
                       double patience_seconds) {
        Streams streams = ToStreams(handles);
        const py::gil_scoped_release release;
        return Save::Begin(std::move(layout), std::move(arena), std::move(streams), to, threads,
                           Nanoseconds(patience_seconds));
      }))
      .def_property_readonly("defers", &Save::defers)
      .def("fence",
           [](Save& save, const py::dict& handles) {
             const Streams streams = ToStreams(handles);
             const py::gil_scoped_release release;
             const int64_t began_ns = MonotonicNs();
             save.Fence(streams);
             return Seconds(MonotonicNs() - began_ns);
           })
      .def("confirm", &Save::Confirm)
      .def("fail", &Save::Fail)
      .def("limit_patience",
           [](Save& save, double seconds) { save.LimitPatience(Nanoseconds(seconds)); })
      .def(
          "await_written", [](Save& save) { save.Await(Save::Stage::kWritten); }, WithoutGil())
      .def(
          "await_committed", [](Save& save) { save.Await(Save::Stage::kCommitted); }, WithoutGil())
      .def("statistics", &Save::statistics);
  py::class_<SaveStatistics>(module, "SaveStatistics")
      .def_readonly("bytes", &SaveStatistics::bytes)
      .def_readonly("write_seconds", &SaveStatistics::write_seconds)
      .def_readonly("p99_seconds", &SaveStatistics::p99_seconds)
      .def_readonly("slowest_seconds", &SaveStatistics::slowest_seconds)
      .def_readonly("gpu_seconds", &SaveStatistics::gpu_seconds)
      .def_property_readonly("tidying_problem", [](const SaveStatistics& statistics) {
        return ToText(statistics.tidying_problem);
      });

  // Python ignores an exception in an exit handler, and would report success.
  module.def("exit_with_failure", [] {
    on_exit(
        [](int status, void* /*unused*/) {
          std::fflush(nullptr);
          if (status == 0) _exit(1);
        },
        nullptr);
  });
}

py::list Choose(const Reader& reader, int32_t rank, int32_t world_size) {
  py::list choices;
  for (const auto [index, usable, held] : reader.Choose(rank, world_size)) {
    const Entry& entry = reader.manifest().entries[index];
    const py::object dtype = entry.kind == Kind::kTensor ? py::cast(entry.dtype) : py::none();
    choices.append(py::make_tuple(entry.path, dtype, entry.element_bytes,
                                  py::tuple(py::cast(entry.shape)), entry.team != 0, entry.differs,
                                  usable, held, index));
  }
  return choices;
}

void BindLoading(py::module_& module) {
  module.def("last_checkpoint_serial", LastSerial);
  module.def("list_checkpoints", [](const std::filesystem::path& root) {
    std::vector<std::pair<int64_t, std::string>> committed;
    for (const Folder& folder : ListFolders(root)) {
      if (folder.state == Folder::State::kCommitted) {
        committed.emplace_back(folder.step, folder.Name());
      }
    }
    return committed;
  });
  module.def("guard_loaded_against_nan", [](const std::filesystem::path& checkpoint) {
    if (const std::optional<Folder> folder = ParseFolder(checkpoint.filename())) {
      LossGuard::OfProcess().Loaded(checkpoint.parent_path(), folder->serial);
    }
  });
  module.def("is_stock_checkpoint", Reader::IsStock);
  module.def("is_stock_metadata", Reader::IsStockMetadata);
  py::class_<Reader>(module, "Reader")
      .def(py::init<std::filesystem::path>(), WithoutGil())
      .def(py::init([](std::string_view metadata, decltype(RemoteFiles::size) size,
                       decltype(RemoteFiles::read) read) {
        return std::make_unique<Reader>(metadata, RemoteFiles{std::move(size), std::move(read)});
      }))
      .def_property_readonly("step", [](const Reader& reader) { return reader.manifest().step; })
      .def_property_readonly("world_size",
                             [](const Reader& reader) { return reader.manifest().world_size; })
      .def_property_readonly("bytes_read", &Reader::bytes_read)
      .def("choose", Choose)
      .def("check_files", &Reader::CheckFiles, WithoutGil())
      .def("cancel", &Reader::Cancel)
      .def("read", [](Reader& reader, const py::list& targets, int threads) {
        std::vector<Reader::Request> requests;
        for (const py::handle item : targets) {
          const auto target = item.cast<py::tuple>();
          requests.push_back(
              {target[0].cast<size_t>(), ToView(target[1], target[2], target[3], target[4])});
        }
        const py::gil_scoped_release release;
        reader.Read(requests, threads);
      });
}

std::vector<std::string> ObsoleteNames(const std::vector<std::string>& committed,
                                       const std::vector<std::string>& others, int64_t serial,
                                       int64_t keep, int64_t keep_every,
                                       const std::vector<std::string>& damaged) {
  // Ranks may be any number of saves ahead of their uploads.
  Inventory root{.last_begun = std::numeric_limits<int64_t>::max()};
  for (const std::string& name : committed) {
    if (const std::optional<Folder> folder = ParseFolder(name)) root.folders.push_back(*folder);
  }
  for (const std::string& name : others) {
    if (const std::optional<Pin> pin = ParsePin(name)) root.pins.push_back(*pin);
    if (const std::optional<Folder> folder = ParseFolder(name)) {
      root.folders.push_back({folder->serial, folder->step, Folder::State::kPartial});
    }
  }
  const Obsolete obsolete = FindObsolete(std::move(root), serial, {keep, keep_every, damaged});
  std::vector<std::string> names;
  names.reserve(obsolete.folders.size() + obsolete.pins.size());
  for (const Folder& folder : obsolete.folders)
    names.push_back(Folder{folder.serial, folder.step}.Name());
  for (const Pin pin : obsolete.pins) names.push_back(pin.Name());
  return names;
}

// For checkpoints at a URL, whose files Python moves. Names, formats and retention stay here.
void BindRemote(py::module_& module) {
  module.attr("METADATA_FOOTER_BYTES") = kFooterBytes;
  module.def("ends_in_our_footer", EndsInFooter);
  module.def("checkpoint_file_name", FileName);
  module.def("checkpoint_file_token", TokenOf);
  module.def("checkpoint_serial_and_step", [](const std::string& name) {
    const std::optional<Folder> folder = ParseFolder(name);
    const bool is_plain = folder && folder->state == Folder::State::kCommitted;
    return is_plain ? std::optional(std::pair(folder->serial, folder->step)) : std::nullopt;
  });
  module.def("pinned_serial", [](const std::string& name) {
    const std::optional<Pin> pin = ParsePin(name);
    return pin ? std::optional(pin->serial) : std::nullopt;
  });
  module.def("obsolete_checkpoints", ObsoleteNames);
  module.def("merge_manifests", [](const std::vector<std::string>& sealed) {
    std::vector<Manifest> by_rank;
    by_rank.reserve(sealed.size());
    for (const std::string& file : sealed) {
      const std::string name = "the manifest of rank " + std::to_string(by_rank.size());
      by_rank.push_back(Unseal(file, name, /*is_merged=*/false));
    }
    if (by_rank.empty()) throw std::invalid_argument("no manifest");
    return py::bytes(MetadataOf(std::move(by_rank)));
  });
}

}  // namespace

void BindCheckpoints(py::module_& module) {
  BindErrors(module);
  BindSaving(module);
  BindLoading(module);
  BindRemote(module);
}

}  // namespace stepwatch

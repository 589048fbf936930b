#include <pybind11/stl.h>

#include <algorithm>
#include <array>

#include "core/internal.h"
#include "python/invoke.h"

namespace gradvar::python {
namespace {

gradvar_tensor described(const Tensor& tensor) {
  gradvar_tensor view{tensor.as<void>(),
                      dtype_code(tensor.dtype),
                      static_cast<int32_t>(tensor.shape.size()),
                      {},
                      {}};
  // The library refuses a tensor of more axes, by its ndim.
  const int axes = std::min(view.ndim, GRADVAR_MAX_DIMS);
  std::copy_n(tensor.shape.begin(), axes, view.shape);
  std::copy_n(tensor.strides.begin(), axes, view.strides);
  return view;
}

struct Term {
  gradvar_term view;
  py::object inputs, grad_outputs, sample_ids, scale = py::none();  // kept alive
};

using Triple = std::array<int64_t, 3>;

void set_rows(Term& term, const py::object& inputs, const py::object& grad_outputs,
              const py::object& sample_ids, int64_t num_samples) {
  const auto view_of = [](const py::object& tensor) {
    return tensor.is_none() ? gradvar_tensor{} : described(tensor.cast<const Tensor&>());
  };
  term.view.inputs = view_of(term.inputs = inputs);
  term.view.grad_outputs = view_of(term.grad_outputs = grad_outputs);
  term.view.sample_ids = view_of(term.sample_ids = sample_ids);
  term.view.num_samples = num_samples;
}

Term make_term(int kind, const py::object& inputs, const py::object& grad_outputs,
               uint32_t parameter_axes, const std::optional<std::array<Triple, 4>>& window,
               int64_t groups, int64_t num_embeddings, std::optional<int64_t> padding_idx,
               const py::object& sample_ids, int64_t num_samples) {
  Term term{};
  set_rows(term, inputs, grad_outputs, sample_ids, num_samples);
  gradvar_term& view = term.view;
  view.size = sizeof view;
  view.kind = kind;
  view.parameter_axes = parameter_axes;
  view.factor = 1;
  int64_t* const settings[] = {view.kernel_size, view.stride, view.padding, view.dilation};
  for (int i = 0; window && i < 4; ++i) std::copy_n((*window)[i].begin(), 3, settings[i]);
  view.groups = groups;
  view.num_embeddings = num_embeddings;
  view.padding_idx = padding_idx.value_or(0);
  view.has_padding_idx = padding_idx.has_value();
  return term;
}

// A layer's term without its two factors, and how those are to be read. It is made once, and then
// takes the factors of each backward pass, as DLPack capsules.
struct Descriptor {
  Term prototype;
  // Index i of `axis` belongs to sample i / inner % samples. With inner = 0 no axis is split.
  int64_t axis, inner, samples;
  bool is_swapped;

  Term term(const py::object& inputs, const py::object& grad_outputs, const py::object& sample_ids,
            int gpu) const {
    const auto read = [&](const py::object& capsule) {
      if (capsule.is_none()) return capsule;
      Tensor tensor = from_dlpack(capsule);
      tensor.gpu = gpu;
      return py::cast(inner ? by_sample(std::move(tensor), axis, samples, inner) : tensor);
    };
    Term result = prototype;
    set_rows(result, read(is_swapped ? grad_outputs : inputs),
             read(is_swapped ? inputs : grad_outputs), sample_ids,
             sample_ids.is_none() ? 0 : samples);
    return result;
  }
};

struct Terms {
  explicit Terms(const py::sequence& terms) {
    for (const py::handle term : terms) views.push_back(term.cast<const Term&>().view);
  }
  int32_t count() const { return static_cast<int32_t>(views.size()); }
  std::vector<gradvar_term> views;
};

// A sequence of terms for each parameter.
struct Model {
  explicit Model(const py::sequence& parameters) {
    for (const py::handle given : parameters) {
      const Terms terms(given.cast<py::sequence>());
      views.insert(views.end(), terms.views.begin(), terms.views.end());
      counts.push_back(terms.count());
    }
  }
  int32_t parameters() const { return static_cast<int32_t>(counts.size()); }
  std::vector<gradvar_term> views;
  std::vector<int32_t> counts;
};

template <class T>
T* data_or_null(const Tensor* tensor) {
  return tensor ? tensor->as<T>() : nullptr;
}

// From an object with the attributes count, mean, deviations and groups.
gradvar_moments moments_of(const py::object& state) {
  const auto& mean = state.attr("mean").cast<const Tensor&>();
  return {sizeof(gradvar_moments),
          mean.shape.at(0),
          state.attr("count").cast<int64_t>(),
          mean.as<double>(),
          data_or_null<double>(state.attr("deviations").cast<const Tensor*>()),
          data_or_null<double>(state.attr("groups").cast<const Tensor*>())};
}

void bind_terms(py::module_& module) {
  py::class_<Term>(module, "Term")
      .def(py::init(&make_term), py::arg("kind"), py::arg("inputs"), py::arg("grad_outputs"),
           py::arg("parameter_axes") = 0, py::arg("window") = py::none(), py::arg("groups") = 1,
           py::arg("num_embeddings") = 0, py::arg("padding_idx") = py::none(),
           py::arg("sample_ids") = py::none(), py::arg("num_samples") = 0)
      .def(
          "scaled",
          [](Term term, double factor, bool allow_tf32) {
            term.view.factor *= factor;
            term.view.allow_tf32 |= allow_tf32;
            return term;
          },
          py::arg("factor"), py::arg("allow_tf32") = false)
      .def_property_readonly("kind", [](const Term& term) { return term.view.kind; })
      .def_readonly("inputs", &Term::inputs)
      .def_readonly("grad_outputs", &Term::grad_outputs)
      .def_readonly("sample_ids", &Term::sample_ids)
      .def("with_rows",
           [](Term term, const py::object& inputs, const py::object& grad_outputs,
              const py::object& sample_ids, int64_t num_samples) {
             set_rows(term, inputs, grad_outputs, sample_ids, num_samples);
             return term;
           })
      .def("with_scale", [](Term term, const py::object& scale) {
        const auto& tensor = scale.cast<const Tensor&>();
        term.view.scale = tensor.as<void>();
        term.view.scale_dtype = dtype_code(tensor.dtype);
        term.scale = scale;
        return term;
      });

  py::class_<Descriptor>(module, "Descriptor")
      .def(py::init<Term, int64_t, int64_t, int64_t, bool>())
      .def("term", &Descriptor::term);

  module.def("check_terms", [](const py::sequence& given) {
    const Terms terms(given);
    size_t bytes;
    gradvar_context context{};
    context.size = sizeof context;
    context.required_workspace = &bytes;
    double unused;
    check(
        gradvar_materialize(terms.views.data(), terms.count(), GRADVAR_FLOAT64, &unused, &context));
  });

  module.def("materialize",
             [](const py::object& device, const py::sequence& given, const Tensor& out) {
               const Terms terms(given);
               invoke(device, py::none(), [&](const gradvar_context* context) {
                 return gradvar_materialize(terms.views.data(), terms.count(),
                                            dtype_code(out.dtype), out.as<void>(), context);
               });
             });

  // Many parameters, each with its place in an array, in one call.
  using Placed = std::tuple<py::sequence, const Tensor*, int64_t>;
  module.def("materialize_each",
             [](const py::object& device, const std::vector<Placed>& given, double factor) {
               std::vector<std::tuple<Terms, int32_t, void*>> parameters;
               for (const auto& [terms, out, first] : given) {
                 const int32_t dtype = dtype_code(out->dtype);
                 parameters.emplace_back(
                     terms, dtype, out->as<char>() + first * (dtype == GRADVAR_FLOAT64 ? 8 : 4));
                 for (gradvar_term& term : std::get<Terms>(parameters.back()).views)
                   term.factor *= factor;
               }
               invoke(device, py::none(), [&](const gradvar_context* context) {
                 size_t most = 0;
                 for (const auto& [terms, dtype, out] : parameters) {
                   const gradvar_status status =
                       gradvar_materialize(terms.views.data(), terms.count(), dtype, out, context);
                   if (status != GRADVAR_OK) return status;
                   if (context->required_workspace)
                     most = std::max(most, *context->required_workspace);
                 }
                 if (context->required_workspace) *context->required_workspace = most;
                 return gradvar_status{GRADVAR_OK};
               });
             });

  // The two factors of `statistics` are the mean and the inverse deviation.
  module.def("normalization_gradients",
             [](const py::object& device, const Term& term, const Term& statistics,
                const Tensor& weight, const Tensor* bias) {
               invoke(device, py::none(), [&](const gradvar_context* context) {
                 return gradvar_normalization_gradients(
                     &term.view, statistics.inputs.is_none() ? nullptr : &statistics.view.inputs,
                     &statistics.view.grad_outputs, dtype_code(weight.dtype), weight.as<void>(),
                     data_or_null<void>(bias), context);
               });
             });

  module.def("weighted_sum", [](const py::object& device, const py::sequence& given,
                                const Tensor* weights, const Tensor& out) {
    const Terms terms(given);
    invoke(device, py::none(), [&](const gradvar_context* context) {
      return gradvar_sum(terms.views.data(), terms.count(), data_or_null<double>(weights),
                         dtype_code(out.dtype), out.as<void>(), context);
    });
  });

  module.def("take_rows", [](const py::object& device, const Tensor& from, const Tensor& rows,
                             const Tensor& out) {
    const gradvar_tensor view = described(from);
    invoke(device, py::none(), [&](const gradvar_context* context) {
      return gradvar_internal_take_rows(&view, rows.as<int64_t>(), rows.shape.at(0), out.as<void>(),
                                        context);
    });
  });

  using RowTotals = std::tuple<const Tensor*, const Tensor*, bool>;
  module.def("row_totals", [](const py::object& device, const std::vector<RowTotals>& given) {
    std::vector<gradvar_row_totals> arrays;
    for (const auto& [rows, totals, is_linear] : given) {
      arrays.push_back({described(*rows), totals->as<double>(), is_linear});
    }
    invoke(device, py::none(), [&](const gradvar_context* context) {
      return gradvar_internal_row_totals(arrays.data(), static_cast<int64_t>(arrays.size()),
                                         context);
    });
  });

  // Row rows[i] of `table` gets the squared norms of the rows of blocks[i].
  module.def("block_norms", [](const py::object& device, const Tensor& blocks,
                               const std::vector<int64_t>& rows, const Tensor& table) {
    std::vector<gradvar_row_totals> arrays;
    Tensor block = blocks;
    block.shape.erase(block.shape.begin());
    block.strides.erase(block.strides.begin());
    for (const int64_t row : rows) {
      arrays.push_back({described(block), table.as<double>() + row * table.shape.at(1), 0});
      block.pointer += blocks.strides.at(0);
    }
    invoke(device, py::none(), [&](const gradvar_context* context) {
      return gradvar_internal_row_totals(arrays.data(), static_cast<int64_t>(arrays.size()),
                                         context);
    });
  });

  module.def("squared_norms", [](const py::object& device, const py::sequence& given,
                                 bool accumulate, const Tensor& out) {
    const Terms terms(given);
    invoke(device, py::none(), [&](const gradvar_context* context) {
      return gradvar_squared_norms(terms.views.data(), terms.count(), accumulate, out.as<double>(),
                                   context);
    });
  });
}

void bind_moments(py::module_& module) {
  module.def("group_doubles", [](int64_t parameters) { return GRADVAR_GROUP_DOUBLES(parameters); });

  module.def("moments_reset",
             [](const py::object& device, const py::object& state, int64_t parameters) {
               gradvar_moments moments = moments_of(state);
               moments.parameters = parameters;
               invoke(device, py::none(), [&](const gradvar_context* context) {
                 return gradvar_moments_reset(&moments, context);
               });
             });

  module.def("moments_add",
             [](const py::object& device, const py::object& state, int64_t offset,
                const py::sequence& given, const Tensor* batch_sum, const Tensor* norms) {
               const gradvar_moments moments = moments_of(state);
               const Terms terms(given);
               invoke(device, py::none(), [&](const gradvar_context* context) {
                 return gradvar_moments_add(&moments, offset, terms.views.data(), terms.count(),
                                            data_or_null<void>(batch_sum),
                                            data_or_null<double>(norms), context);
               });
             });

  module.def("moments_add_held", [](const py::object& device, const py::object& state,
                                    int64_t parameters, int64_t offset, int64_t place,
                                    const Tensor* rows, const py::sequence& given) {
    gradvar_moments moments = moments_of(state);
    moments.parameters = parameters;
    const Terms terms(given);
    invoke(device, py::none(), [&](const gradvar_context* context) {
      return gradvar_internal_moments_add_held(&moments, offset, place, data_or_null<int64_t>(rows),
                                               rows ? rows->shape.at(0) : 0, terms.views.data(),
                                               terms.count(), context);
    });
  });

  module.def("fused_tiles", [](const py::object& device, const py::sequence& given, bool has_sum,
                               bool has_moments) {
    const Terms terms(given);
    int64_t tiles = 0;
    invoke(device, py::none(), [&](const gradvar_context* context) {
      return gradvar_internal_fused_tiles(terms.views.data(), terms.count(), has_sum, has_moments,
                                          &tiles, context);
    });
    return tiles;
  });

  module.def("fused_product", [](const py::object& device, const py::sequence& given,
                                 const Tensor* batch_sum, const Tensor* norms, int64_t tiles,
                                 const py::object& state, int64_t offset) {
    const gradvar_moments moments = state.is_none() ? gradvar_moments{} : moments_of(state);
    const Terms terms(given);
    invoke(device, py::none(), [&](const gradvar_context* context) {
      return gradvar_internal_fused_product(
          terms.views.data(), terms.count(), data_or_null<void>(batch_sum),
          data_or_null<double>(norms), tiles, moments.size ? &moments : nullptr, offset, context);
    });
  });

  module.def("moments_merge",
             [](const py::object& device, const py::object& state, const py::object& other) {
               const gradvar_moments moments = moments_of(state), added = moments_of(other);
               invoke(device, py::none(), [&](const gradvar_context* context) {
                 return gradvar_moments_merge(&moments, &added, context);
               });
             });

  module.def("moments_summary",
             [](const py::object& device, const py::object& state, const Tensor& out) {
               const gradvar_moments moments = moments_of(state);
               invoke(device, py::none(), [&](const gradvar_context* context) {
                 return gradvar_moments_summary(&moments, out.as<gradvar_summary>(), context);
               });
             });

  module.def("snr_from_totals", [](int64_t count, double squared_mean, double deviations) {
    gradvar_snr s;
    check(gradvar_snr_from_totals(count, squared_mean, deviations, &s));
    return std::array{s.snr,         s.signal,         s.noise,  s.plugin,
                      s.noise_scale, s.standard_error, s.degrees};
  });
}

void bind_inner_products(py::module_& module) {
  module.def("dot", [](const py::object& device, const py::sequence& parameters,
                       const std::vector<const Tensor*>& directions, const Tensor& out) {
    const Model model(parameters);
    std::vector<const void*> pointers;
    for (const Tensor* direction : directions) pointers.push_back(direction->as<void>());
    invoke(device, py::none(), [&](const gradvar_context* context) {
      return gradvar_dot(model.views.data(), model.counts.data(), model.parameters(),
                         pointers.data(), dtype_code(directions.at(0)->dtype), out.as<double>(),
                         context);
    });
  });

  module.def("gram", [](const py::object& device, const py::sequence& parameters,
                        const py::sequence& others, const std::string& dtype, const Tensor& out) {
    const Model model(parameters), other(others);
    invoke(device, py::none(), [&](const gradvar_context* context) {
      return gradvar_gram(model.views.data(), model.counts.data(),
                          other.views.empty() ? nullptr : other.views.data(), other.counts.data(),
                          model.parameters(), dtype_code(dtype), out.as<double>(), context);
    });
  });

  using Leaf = std::tuple<std::string, std::vector<int64_t>, int64_t>;
  module.def("sketch",
             [](const py::object& device, const py::sequence& parameters,
                const std::vector<Leaf>& given, uint64_t seed, bool accumulate, const Tensor& out) {
               const Model model(parameters);
               std::vector<gradvar_leaf> leaves;
               for (const auto& [name, shape, offset] : given) {
                 leaves.push_back({sizeof(gradvar_leaf), name.c_str(),
                                   static_cast<int32_t>(shape.size()), shape.data(), offset});
               }
               invoke(device, py::none(), [&](const gradvar_context* context) {
                 return gradvar_sketch(model.views.data(), model.counts.data(), leaves.data(),
                                       model.parameters(), out.shape.at(1), seed, accumulate,
                                       out.as<float>(), context);
               });
             });

  module.def("target_variance", [](const py::object& device, const py::sequence& parameters,
                                   const Tensor& slopes, const std::string& dtype,
                                   const Tensor& out) {
    const Model model(parameters);
    const gradvar_tensor view = described(slopes);
    invoke(device, py::none(), [&](const gradvar_context* context) {
      return gradvar_target_variance(model.views.data(), model.counts.data(), model.parameters(),
                                     &view, dtype_code(dtype), out.as<gradvar_estimate>(), context);
    });
  });
}

}  // namespace

void bind_per_sample(py::module_& module) {
  bind_terms(module);
  bind_moments(module);
  bind_inner_products(module);
}

}  // namespace gradvar::python

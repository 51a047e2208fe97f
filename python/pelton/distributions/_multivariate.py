"""The normal distribution of vectors."""

# ruff: noqa: RUF012 (the base class declares `arg_constraints` read-only)

from pelton import _core
from pelton._array import reductions
from pelton._array.dtypes import as_real
from pelton._array.elementwise import log
from pelton._array.manipulation import broadcast_shapes, flip
from pelton._array.products import diagonal
from pelton._core import Tensor
from pelton.distributions import constraints
from pelton.distributions._location_scale import LOG_SQRT_2_PI
from pelton.distributions._triangular import cholesky, has_positive_diagonal, invert_lower, solve_lower
from pelton.distributions.distribution import Distribution, Shape, behind
from pelton.distributions.utils import lazy_property
from pelton.errors import InvalidValueError


class MultivariateNormal(Distribution):
    """Normal vectors with mean `loc`. Give one of the three matrices; `scale_tril` needs no factorization."""

    has_rsample = True
    arg_constraints = {
        "loc": constraints.real_vector,
        "covariance_matrix": constraints.positive_definite,
        "precision_matrix": constraints.positive_definite,
        "scale_tril": constraints.lower_cholesky,
    }
    support = constraints.real_vector

    def __init__(
        self,
        loc: Tensor,
        covariance_matrix: Tensor | None = None,
        precision_matrix: Tensor | None = None,
        scale_tril: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        matrices = {
            "covariance_matrix": covariance_matrix,
            "precision_matrix": precision_matrix,
            "scale_tril": scale_tril,
        }
        given = [(name, as_real(matrix)) for name, matrix in matrices.items() if matrix is not None]
        if len(given) != 1:
            raise InvalidValueError(f"MultivariateNormal: give just one of {', '.join(matrices)}")
        ((name, matrix),) = given
        event = matrix.shape[-1:]
        if matrix.ndim < 2 or loc.ndim < 1 or matrix.shape[-2:-1] != event or loc.shape[-1] not in (event[0], 1):
            shapes = f"{loc.shape} and {matrix.shape}"
            raise InvalidValueError(
                f"MultivariateNormal: loc and {name} must be (..., n) and (..., n, n), not {shapes}"
            )
        batch = broadcast_shapes(loc.shape[:-1], matrix.shape[:-2])
        self.loc = _core.broadcast_to(as_real(loc), (*batch, *event))
        # The matrix is checked and factorized once, and not for each member of the batch.
        setattr(self, name, matrix)
        super().__init__(batch, event, validate_args)
        self._factor = matrix if name == "scale_tril" else _factor_of(name, behind(matrix, self._verdict))
        setattr(self, name, self._for_batch(matrix))

    @lazy_property
    def scale_tril(self) -> Tensor:
        """The lower Cholesky factor of the covariance."""
        return self._for_batch(self._factor)

    @lazy_property
    def covariance_matrix(self) -> Tensor:
        """The covariance."""
        return self._for_batch(self._factor @ self._factor.mT)

    @lazy_property
    def precision_matrix(self) -> Tensor:
        """The inverse of the covariance."""
        inverse = invert_lower(self._factor)
        return self._for_batch(inverse.mT @ inverse)

    @property
    def mean(self) -> Tensor:
        return self.loc

    @property
    def mode(self) -> Tensor:
        return self.loc

    @property
    def variance(self) -> Tensor:
        return _core.broadcast_to(reductions.sum(self._factor**2, -1), self._extended_shape())

    def _draw(self, shape: Shape) -> Tensor:
        noise = _core.normal(shape, self.loc.dtype, self.loc.device)
        return self.loc + (noise[..., None, :] @ self._factor.mT)[..., 0, :]

    def _log_prob(self, value: Tensor) -> Tensor:
        return -0.5 * self._whitened_square((value - self.loc)[..., None]) - self._log_normalizer()

    def _entropy(self) -> Tensor:
        return _core.broadcast_to(self._log_normalizer() + self._event_shape[0] / 2, self._batch_shape)

    def _whitened_square(self, columns: Tensor) -> Tensor:
        """The sum of the squared Mahalanobis lengths of the columns."""
        return reductions.sum(solve_lower(self._factor, columns) ** 2, (-2, -1))

    def _log_normalizer(self) -> Tensor:
        return reductions.sum(log(diagonal(self._factor)) + LOG_SQRT_2_PI, -1)

    def _for_batch(self, matrix: Tensor) -> Tensor:
        return _core.broadcast_to(matrix, (*self._extended_shape(), *self._event_shape))


def _factor_of(name: str, matrix: Tensor) -> Tensor:
    # The factor of a precision in reverse order is, reversed and transposed, the inverse of the covariance's.
    is_precision = name == "precision_matrix"
    lower = flip(cholesky(flip(matrix, (-2, -1))), (-2, -1)).mT if is_precision else cholesky(matrix)
    lower = _core.require(lower, has_positive_diagonal(lower), f"MultivariateNormal: {name} must be positive definite")
    return invert_lower(lower) if is_precision else lower

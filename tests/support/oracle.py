"""The layers in float64 numpy, from their definitions. Shares no code with the package.

IterNorm and ZCA are functions of the covariance's eigenvalues, so their gradients are divided differences.
"""

import numpy as np


def error(actual, expected):
    """‖a − b‖/‖b‖, or absolute where the exact result is zero."""
    actual, expected = as_float64(actual), as_float64(expected)
    assert actual.size == expected.size
    return np.linalg.norm(actual.ravel() - expected.ravel()) / (np.linalg.norm(expected.ravel()) or 1.0)


def as_float64(value):
    return (
        value.detach().cpu().double().numpy() if hasattr(value, "detach") else np.asarray(value, np.float64)
    )


def newton_schulz_gain(lam, T):
    """p(λ) after T steps, and its divided differences by the product rule, with m = λp² and no division."""
    m, p = lam, np.ones_like(lam)
    m_slope, p_slope = np.ones((len(lam), len(lam))), np.zeros((len(lam), len(lam)))
    for _ in range(T):
        a, b = m[:, None], m[None, :]
        p_slope = p_slope * (1.5 - (a + b) / 4) - m_slope * np.add.outer(p, p) / 4
        m_slope = m_slope * (9 - 6 * (a + b) + a * a + a * b + b * b) / 4
        m, p = m * (3 - m) ** 2 / 4, p * (3 - m) / 2
    return p, p_slope


class Layer:
    """One group's arithmetic is left to the subclass. `step` returns everything that a call produces."""

    def __init__(self, channels, groups, weight, bias, eps, momentum, axis):
        self.groups, self.size = groups, channels // groups
        self.eps, self.momentum, self.axis = eps, momentum, axis
        weight = np.ones(channels) if weight is None else as_float64(weight)
        self.dense = weight.ndim == 3
        self.gamma = weight if self.dense else np.stack([np.diag(w) for w in weight.reshape(groups, -1)])
        self.beta = (np.zeros(channels) if bias is None else as_float64(bias)).reshape(groups, -1)
        self.mean = np.zeros((groups, self.size))
        self.matrix = np.stack([np.eye(self.size)] * groups)
        self.cov, self.power = self.matrix.copy(), np.full(groups, float(self.size))
        self.samples, self.batches = np.zeros(groups), np.zeros(groups)
        self.activation = None

    def count(self, g, m, items):
        self.batches[g] += 1
        self.share = 1 / self.batches[g] if self.momentum is None else self.momentum
        if self.momentum == "auto":
            self.share = max(np.clip(min(m / (64 * self.size), items / 40), 0.1, 0.8), 1 / self.batches[g])
        self.samples[g] = (1 - self.share) * self.samples[g] + m * (self.share > 0)

    def blend(self, old, new):
        return (1 - self.share) * old + self.share * new

    def activated(self, z):
        """The activation, and its slope."""
        if self.activation == "silu":
            sigmoid = 0.5 + 0.5 * np.tanh(z / 2)
            return z * sigmoid, sigmoid * (1 + z * (1 - sigmoid))
        return (np.maximum(z, 0), z > 0) if self.activation else (z, 1.0)

    def step(self, x, dy, training=True):
        x, dy = (np.moveaxis(as_float64(tensor), self.axis, -1) for tensor in (x, dy))
        X, dY = (array.reshape(-1, self.groups, self.size) for array in (x, dy))
        Y, dX, dgamma, dbeta = np.empty(X.shape), np.empty(X.shape), [], []
        for g in range(self.groups):
            if training:
                shifted = X[:, g] - X[0, g]
                Xc = shifted - shifted.mean(0)
                self.count(g, len(Xc), len(x) if self.axis % x.ndim else len(Xc))
                white, backward = self.train(g, Xc)
                self.mean[g] = self.blend(self.mean[g], X[:, g].mean(0))
                self.cov[g] = self.blend(self.cov[g], Xc.T @ Xc / len(Xc))
                self.power[g] = self.blend(self.power[g], (white**2).sum() / len(Xc))
            else:
                W = self.evaluation_matrix(g)
                white = (X[:, g] - self.mean[g]) @ W
            Y[:, g], slope = self.activated(white @ self.gamma[g] + self.beta[g])
            dZ = dY[:, g] * slope
            G = dZ @ self.gamma[g].T
            dXc = backward(G - G.mean(0)) if training else G @ W.T
            dX[:, g] = dXc - training * dXc.mean(0)
            dgamma.append(white.T @ dZ if self.dense else (white * dZ).sum(0))
            dbeta.append(dZ.sum(0))
        y, dx = (np.moveaxis(array.reshape(x.shape), -1, self.axis) for array in (Y, dX))
        return {"y": y, "dx": dx, "dweight": np.stack(dgamma), "dbias": np.stack(dbeta), **self.buffers()}

    def evaluation_matrix(self, g):
        """With the least ridge that gives training's power, or less if few samples have been seen."""
        if not self.samples[g]:
            return self.matrix[g].T
        p, live = self.power[g], self.live_channels(g)
        cov = self.cov[g] * np.outer(live, live)
        target = 1.001 * min(p, np.sqrt(self.samples[g] * p) / 2)
        lam = np.linalg.eigvalsh(cov).clip(0)
        low, high = 1e-30, 1e4 * (lam.sum() + self.eps)
        for _ in range(60):
            ridge = np.sqrt(low * high)
            low, high = (ridge, high) if lam @ self.gain(lam, ridge) ** 2 > target else (low, ridge)
        return self.solve(cov, high) * live

    def live_channels(self, g):
        return np.ones(self.size)

    def buffers(self):
        return {
            "running_mean": self.mean.copy(),
            "running_cov": self.cov.copy(),
            "running_power": self.power.copy(),
            "running_samples": self.samples.copy(),
            "num_batches_tracked": self.batches.copy(),
        }


class Spectral(Layer):
    """IterNorm, or exact ZCA if T is None."""

    def __init__(self, *arguments, T):
        super().__init__(*arguments)
        self.T = T

    def gain(self, lam, ridge=0.0):
        if self.T is None:
            return (lam + self.eps + ridge) ** -0.5
        tau = (lam + self.eps).sum() + ridge
        m, p = (lam + self.eps + ridge) / tau, tau**-0.5
        for _ in range(self.T):
            m, p = m * (3 - m) ** 2 / 4, p * (3 - m) / 2
        return p * np.ones_like(lam)

    def solve(self, cov, ridge=0.0):
        lam, V = np.linalg.eigh(cov)
        return V * self.gain(lam.clip(0), ridge) @ V.T

    def train(self, g, Xc):
        m, c = Xc.shape
        # From the singular values, which keep the small eigenvalues that the covariance would round away.
        _, singular, Vt = np.linalg.svd(Xc, full_matrices=m < c)
        singular[singular < 1e-14 * singular[0]] = 0
        variances, V = np.pad(singular**2 / m, (0, c - len(singular))), Vt.T
        W, lam = V * self.gain(variances) @ V.T, variances + self.eps
        self.matrix[g] = self.blend(self.matrix[g], W)  # as `functional.iter_norm` keeps it

        def backward(G):
            dW, tau = V.T @ (Xc.T @ G + G.T @ Xc) @ V / 2, lam.sum()
            if self.T is None:
                root = np.sqrt(lam)
                dsigma = -dW / (np.outer(root, root) * np.add.outer(root, root))
            else:
                p, slope = newton_schulz_gain(lam / tau, self.T)
                dtau = -np.diag(dW) @ (np.diag(slope) * lam / tau + p / 2) / tau**1.5
                dsigma = slope * dW / tau**1.5 + dtau * np.eye(c)
            return G @ W + 2 / m * Xc @ V @ dsigma @ V.T

        return Xc @ W, backward


class Cholesky(Layer):
    """By a QR factorisation of the samples, which never forms their covariance."""

    def __init__(self, *arguments, shrinkage):
        super().__init__(*arguments)
        self.shrinkage = shrinkage

    def gain(self, lam, ridge):
        return ((1 - self.shrinkage) * (lam + self.eps + ridge) + self.shrinkage) ** -0.5

    def live_channels(self, g):
        """A small batch's rank is used up by the first channels."""
        W, p = self.solve(self.cov[g]), self.power[g]
        total = np.cumsum(np.diag(W.T @ self.cov[g] @ W))
        short = self.shrinkage < 1e-3 and total[-1] > 1.2 * p * (1 - total[-1] / self.samples[g])
        return (total <= p + 0.5) | (not short)

    def solve(self, cov, ridge=0.0):
        on_diagonal = (1 - self.shrinkage) * (self.eps + ridge) + self.shrinkage
        sigma = (1 - self.shrinkage) * cov + on_diagonal * np.eye(self.size)
        return np.linalg.inv(np.linalg.cholesky(sigma)).T

    def train(self, g, Xc):
        (m, c), kept = Xc.shape, 1 - self.shrinkage
        ridge = np.sqrt(kept * self.eps + self.shrinkage) * np.eye(c)
        R = np.linalg.qr(np.concatenate([Xc * np.sqrt(kept / m), ridge]), mode="r")
        W = np.linalg.inv(R * np.sign(np.diag(R))[:, None])
        Y = Xc @ W

        def backward(G):
            overlap = Y.T @ G
            return (G - kept / m * Y @ (np.triu(overlap) + np.triu(overlap, 1).T)) @ W.T

        return Y, backward


class SWBN(Layer):
    def __init__(self, *arguments, criterion, alpha, max_trace):
        super().__init__(*arguments)
        self.criterion, self.alpha, self.max_trace = criterion, alpha, max_trace
        self.var = np.ones_like(self.mean)

    def train(self, g, Xc):
        v = (Xc**2).mean(0)
        self.var[g] = self.blend(self.var[g], v)
        Xs = Xc / np.sqrt(v + self.eps)
        R, W = Xs.T @ Xs / len(Xs) + 1e-6 * (self.criterion == "kl") * np.eye(self.size), self.matrix[g]
        E = W @ R @ W.T - np.eye(self.size)
        norm = np.linalg.norm(E) or 1.0
        rate = norm if self.criterion == "kl" else np.linalg.norm(R) or 1.0
        W = W - min(self.alpha, 0.5 / rate) * (E @ W if self.criterion == "kl" else E @ W @ R / norm)
        W = (W + W.T) / 2
        if self.max_trace is not None and np.trace(W) > self.max_trace:
            W *= self.max_trace / np.trace(W)
        self.matrix[g] = W
        return Xs @ W, lambda G: (G @ W.T - Xs * (G @ W.T * Xs).mean(0)) / np.sqrt(v + self.eps)

    def evaluation_matrix(self, g):
        return self.matrix[g].T / np.sqrt(self.var[g] + self.eps)[:, None]

    def buffers(self):
        return {
            "running_mean": self.mean.copy(),
            "running_var": self.var.copy(),
            "whitening": self.matrix.copy(),
            "num_batches_tracked": self.batches.copy(),
        }


def of(layer):
    """The oracle of a new layer: its settings and parameters, and the buffers' first values."""
    shared = layer.num_features, layer.num_groups, layer.weight, layer.bias, layer.eps, layer.momentum
    if hasattr(layer, "criterion"):
        options = {"criterion": layer.criterion, "alpha": float(layer.alpha), "max_trace": layer.max_trace}
        exact = SWBN(*shared, layer.channel_axis, **options)
    elif hasattr(layer, "shrinkage"):
        exact = Cholesky(*shared, layer.channel_axis, shrinkage=layer.shrinkage)
    else:
        exact = Spectral(*shared, layer.channel_axis, T=getattr(layer, "T", None))
    exact.activation = layer.activation
    return exact

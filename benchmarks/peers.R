# The R methods that bqr is compared with. peers.py runs this as
#   Rscript peers.R PEER FORMULA train.csv new.csv out.csv TAU...
# Each peer returns a row for each level and new row: the estimate, and the ends of its 95% band.
DRAWS <- 500

normal_band <- function(mean, sd) {
  mean <- as.vector(mean)
  half <- qnorm(0.975) * as.vector(sd)
  data.frame(mean = mean, lower = mean - half, upper = mean + half)
}

each_level <- function(taus, f) do.call(rbind, lapply(taus, f))

# qgam, with the mean's terms in the scale's formula too if `scale` is set and it accepts them.
fit_qgam <- function(form, train, new, taus, scale) {
  run <- function(form) {
    capture.output(fit <- qgam::mqgam(form, train, qu = taus))
    each_level(taus, function(tau) {
      found <- qgam::qdo(fit, tau, predict, newdata = new, se.fit = TRUE)
      normal_band(found$fit, found$se.fit)
    })
  }
  if (scale) tryCatch(run(list(form, form[-2])), error = function(e) run(form)) else run(form)
}

# quantreg, with a bootstrap over rows, or a wild bootstrap over clusters.
fit_quantreg <- function(form, train, new, taus, cluster = NULL) {
  frame <- model.frame(form, train)
  x <- model.matrix(terms(frame), frame)
  at <- model.matrix(delete.response(terms(frame)), new)
  each_level(taus, function(tau) {
    draws <- if (is.null(cluster)) {
      quantreg::boot.rq(x, train$y, tau, R = DRAWS, bsmethod = "xy")$B
    } else {
      quantreg::boot.rq(x, train$y, tau, R = DRAWS, cluster = cluster)$B
    }
    estimate <- quantreg::rq.fit(x, train$y, tau)$coefficients
    normal_band(at %*% estimate, apply(at %*% t(draws), 1, sd))
  })
}

# survreg, with the spline's degrees of freedom and the distribution chosen by AIC.
fit_survreg <- function(form, train, new, taus) {
  options <- expand.grid(df = 1:6, dist = c("gaussian", "logistic", "extreme"))
  fits <- Map(function(df, dist) {
    survival::survreg(update(form, bquote(. ~ splines::ns(x, .(df)))), train, dist = dist)
  }, options$df, as.character(options$dist))
  fit <- fits[[which.min(sapply(fits, AIC))]]
  each_level(taus, function(tau) {
    found <- predict(fit, new, type = "uquantile", p = tau, se.fit = TRUE)
    normal_band(found$fit, found$se.fit)
  })
}

# A GAM's linear predictors at new rows: the estimate in column 1, and then posterior draws.
predictors <- function(fit, new) {
  x <- predict(fit, new, type = "lpmatrix")
  weights <- cbind(coef(fit), t(mgcv::rmvn(DRAWS, coef(fit), vcov(fit))))
  parts <- attr(x, "lpi")
  if (is.null(parts)) parts <- list(seq_len(ncol(x)))
  lapply(parts, function(j) x[, j, drop = FALSE] %*% weights[j, , drop = FALSE])
}

# `at_level` gives the quantile for each row and each column of `predictors`.
drawn_band <- function(taus, rows, at_level) {
  each_level(taus, function(tau) {
    values <- matrix(at_level(tau), rows)
    ends <- apply(values[, -1], 1, quantile, c(0.025, 0.975), type = 1)
    data.frame(mean = values[, 1], lower = ends[1, ], upper = ends[2, ])
  })
}

# A logistic smooth for the zeros, and a gamma or log-normal location-scale smooth, by AIC.
fit_hurdle <- function(form, train, new, taus) {
  chance <- gam(update(form, I(y > 0) ~ .), binomial, train, method = "REML")
  share <- plogis(predictors(chance, new)[[1]])
  positive <- train[train$y > 0, ]
  by_gamma <- gam(list(form, form[-2]), gammals, positive)
  by_normal <- gam(list(update(form, log(y) ~ .), form[-2]), gaulss, positive)
  is_gamma <- AIC(by_gamma) < AIC(by_normal) + 2 * sum(log(positive$y))
  fit <- if (is_gamma) by_gamma else by_normal
  eta <- predictors(fit, new)
  # The logarithm of the gamma's dispersion, or the normal's 1/sd.
  second <- fit$family$linfo[[2]]$linkinv(eta[[2]])
  drawn_band(taus, nrow(new), function(tau) {
    level <- pmax(1 - (1 - tau) / share, 0)
    if (is_gamma) {
      qgamma(level, exp(-second), scale = exp(eta[[1]] + second))
    } else {
      qlnorm(level, eta[[1]], 1 / second)
    }
  })
}

fit_negative_binomial <- function(form, train, new, taus) {
  fit <- gam(form, nb, train)
  mean <- exp(predictors(fit, new)[[1]])
  drawn_band(taus, nrow(new), function(tau) qnbinom(tau, fit$family$getTheta(TRUE), mu = mean))
}

# The beta family for a share, or the censored normal if rows sit on an upper bound.
fit_bounded <- function(form, train, new, taus) {
  top <- max(train$y)
  if (sum(train$y == top) == 1) {
    fit <- gam(form, betar, train)
    mean <- plogis(predictors(fit, new)[[1]])
    phi <- fit$family$getTheta(TRUE)
    return(drawn_band(taus, nrow(new), function(tau) qbeta(tau, mean * phi, (1 - mean) * phi)))
  }
  train$y <- cbind(train$y, ifelse(train$y == top, Inf, train$y))
  fit <- gam(form, cnorm, train)
  mean <- predictors(fit, new)[[1]]
  drawn_band(taus, nrow(new), function(tau) pmin(qnorm(tau, mean, fit$family$getTheta(TRUE)), top))
}

PEERS <- list(
  qgam = function(...) fit_qgam(..., scale = TRUE),
  qgam_one_scale = function(...) fit_qgam(..., scale = FALSE),
  quantreg = fit_quantreg,
  quantreg_clusters = function(form, train, ...) fit_quantreg(form, train, ..., cluster = train$id),
  quantreg_blocks = function(form, train, ...) {
    fit_quantreg(form, train, ..., cluster = cut(seq_len(nrow(train)), 25, labels = FALSE))
  },
  survreg = fit_survreg,
  hurdle = fit_hurdle,
  negative_binomial = fit_negative_binomial,
  bounded = fit_bounded
)

arguments <- commandArgs(trailingOnly = TRUE)
peer <- arguments[1]
# Loaded before the clock starts.
package <- switch(sub("_.*", "", peer), qgam = "qgam", quantreg = "quantreg", survreg = "survival", "mgcv")
suppressMessages(library(package, character.only = TRUE))
train <- read.csv(arguments[3], stringsAsFactors = TRUE)
new <- read.csv(arguments[4], stringsAsFactors = TRUE)
set.seed(0)
seconds <- system.time(
  found <- suppressWarnings(
    PEERS[[peer]](as.formula(arguments[2]), train, new, as.numeric(arguments[-(1:5)]))
  )
)
write.csv(cbind(found, seconds = sum(seconds[1:2])), arguments[5], row.names = FALSE)

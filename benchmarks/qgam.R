# Fit qgam to each sample in a file, and predict with standard errors.
# Arguments: samples.csv new.csv out.csv formula warm_up tau...
suppressMessages(library(qgam))
arguments <- commandArgs(trailingOnly = TRUE)
samples <- read.csv(arguments[1])
new <- read.csv(arguments[2])
form <- eval(parse(text = arguments[4]))
taus <- as.numeric(arguments[-(1:5)])

run <- function(data) {
  started <- Sys.time()
  capture.output(fit <- suppressWarnings(mqgam(form, data, qu = taus)))
  mean <- sapply(taus, function(tau) qdo(fit, tau, predict, newdata = new, se.fit = TRUE)$fit)
  seconds <- as.numeric(Sys.time() - started, units = "secs")
  data.frame(mean = as.vector(mean), seconds = seconds)
}

samples <- split(samples, samples$sample)
if (as.logical(arguments[5])) invisible(run(head(samples[[1]], 200)))
write.csv(do.call(rbind, lapply(samples, run)), arguments[3], row.names = FALSE)

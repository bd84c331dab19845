// The arithmetic of kernels/optimizer.h, written once. The scalar, Highway and CUDA back ends each include this file
// inside their own namespace, so it has no guard. They first define SHARDSCOPE_PASS (the functions' attributes) and:
//
//   Vec       some consecutive floats, with + - * /, splat() and root()
//   Cursor    walks `count` elements a Vec at a time, and loads and stores at its position
//   Total     a sum over the elements under a cursor
//
// A pass loads its floats first and its gradient last. A GPU thread stops at the branch that widens a gradient, and
// only the loads before that are in flight together.

SHARDSCOPE_PASS Vec direction(const Rates& rates, Vec weight, Vec momentum, Vec variance) {
    return momentum / (root(variance) + splat(rates.epsilon)) + splat(rates.weightDecay) * weight;
}

SHARDSCOPE_PASS Vec nextMomentum(const Rates& rates, Vec momentum, Vec gradient) {
    return splat(rates.beta1) * momentum + splat(rates.oneMinusBeta1) * gradient;
}

SHARDSCOPE_PASS Vec nextVariance(const Rates& rates, Vec variance, Vec gradient) {
    return splat(rates.beta2) * variance + splat(rates.oneMinusBeta2) * gradient * gradient;
}

SHARDSCOPE_PASS void storeWeights(const Cursor& at, const State& state, Vec weight) {
    at.store(weight, state.master);
    if (state.weights.data)
        at.store(weight, state.weights);
}

SHARDSCOPE_PASS float scaleOf(const std::uint8_t* message) {
    return *reinterpret_cast<const float*>(message);
}

SHARDSCOPE_PASS void run(const SumSquares pass) {
    Total squares;
    for (Cursor at(pass.count); at.more(); at.advance()) {
        const Vec value = at.load(pass.values);
        squares.add(at, value * value);
    }
    squares.addTo(pass.sums, 0);
}

SHARDSCOPE_PASS void run(const AdamStep pass) {
    for (Cursor at(pass.count); at.more(); at.advance()) {
        const Vec weight = at.load(pass.state.master);
        const Vec oldMomentum = at.load(pass.state.expAvg);
        const Vec oldVariance = at.load(pass.state.expAvgSq);
        const Vec gradient =
            at.load(pass.gradient) * splat(pass.gradientScale) + splat(pass.rates.weightDecay) * weight;
        Vec momentum = nextMomentum(pass.rates, oldMomentum, gradient);
        const Vec variance = nextVariance(pass.rates, oldVariance, gradient);
        if (pass.mask)
            momentum = at.masked(momentum, pass.mask);
        const Vec denominator = root(variance) / splat(pass.varianceCorrection) + splat(pass.rates.epsilon);
        at.store(momentum, pass.state.expAvg);
        at.store(variance, pass.state.expAvgSq);
        storeWeights(at, pass.state, weight * splat(pass.shrink) - splat(pass.stepSize) * (momentum / denominator));
    }
}

SHARDSCOPE_PASS void run(const LambMoments pass) {
    Total weights;
    Total updates;
    for (Cursor at(pass.count); at.more(); at.advance()) {
        const Vec weight = at.load(pass.state.master);
        const Vec oldMomentum = at.load(pass.state.expAvg);
        const Vec oldVariance = at.load(pass.state.expAvgSq);
        const Vec gradient = at.load(pass.gradient) * splat(pass.gradientScale);
        const Vec momentum = nextMomentum(pass.rates, oldMomentum, gradient);
        const Vec variance = nextVariance(pass.rates, oldVariance, gradient);
        at.store(momentum, pass.state.expAvg);
        at.store(variance, pass.state.expAvgSq);
        const Vec update = direction(pass.rates, weight, momentum, variance);
        weights.add(at, weight * weight);
        updates.add(at, update * update);
    }
    weights.addTo(pass.sums, 0);
    updates.addTo(pass.sums, 1);
}

SHARDSCOPE_PASS void run(const Update pass) {
    const float stepSize = pass.coefficient ? pass.stepSize * *pass.coefficient : pass.stepSize;
    const float scale = pass.message && pass.count > 0 ? scaleOf(pass.message) : 0;
    for (Cursor at(pass.count); at.more(); at.advance()) {
        const Vec weight = at.load(pass.state.master);
        const Vec variance = at.load(pass.state.expAvgSq);
        Vec momentum = pass.message ? at.unpack(pass.message + scaleBytes, scale) : at.load(pass.state.expAvg);
        if (pass.mask)
            momentum = at.masked(momentum, pass.mask);
        if (pass.message || pass.mask)
            at.store(momentum, pass.state.expAvg);
        const Vec change = splat(-stepSize) * direction(pass.rates, weight, momentum, variance);
        storeWeights(at, pass.state, weight + change);
        if (pass.accumulator)
            at.store(at.load(pass.accumulator) + change, pass.accumulator);
    }
}

SHARDSCOPE_PASS void run(const Compensate pass) {
    Total squares;
    for (Cursor at(pass.count); at.more(); at.advance()) {
        const Vec error = at.load(pass.error);
        const Vec momentum = pass.momentum ? at.load(pass.momentum) : splat(0);
        const Vec gradient = pass.gradient.data ? at.load(pass.gradient) : splat(0);
        const Vec value = splat(pass.keep) * momentum + splat(pass.gain) * gradient + error;
        at.store(value, pass.error);
        squares.add(at, value * value);
    }
    squares.addTo(pass.sums, 0);
}

SHARDSCOPE_PASS void run(const Average pass) {
    const float share = 1.0F / static_cast<float>(pass.ranks);
    Total squares;
    for (Cursor at(pass.count); at.more(); at.advance()) {
        const Vec error = at.load(pass.error);
        Vec value = splat(0);
        for (int rank = 0; rank < pass.ranks; ++rank) {
            const std::uint8_t* message = pass.messages + rank * pass.pitch;
            value = value + at.unpack(message + scaleBytes, scaleOf(message) * share);
        }
        value = value + error;
        at.store(value, pass.error);
        squares.add(at, value * value);
    }
    squares.addTo(pass.sums, 0);
}

SHARDSCOPE_PASS void run(const Compress pass) {
    if (pass.count == 0)
        return;
    const auto scale = static_cast<float>(sqrt(*pass.squares / static_cast<double>(pass.population)));
    if (Cursor::leads())
        *reinterpret_cast<float*>(pass.message) = scale;
    Total squares;
    for (Cursor at(pass.count); at.more(); at.advance()) {
        const Vec value = at.load(pass.error);
        const Vec error = value - at.pack(value, pass.message + scaleBytes, scale);
        at.store(error, pass.error);
        squares.add(at, error * error);
    }
    squares.addTo(pass.sums, 0);
}

SHARDSCOPE_PASS void run(const Decompress pass) {
    const float scale = pass.count > 0 ? scaleOf(pass.message) : 0;
    for (Cursor at(pass.count); at.more(); at.advance()) {
        const Vec value = at.unpack(pass.message + scaleBytes, scale);
        at.store(pass.mask ? at.masked(value, pass.mask) : value, pass.values);
    }
}

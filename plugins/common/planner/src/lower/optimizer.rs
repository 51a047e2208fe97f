//! The updates of Adam and SGD. One thread works out the coefficients, in float64 wherever float32 would cancel, and
//! one pass then updates every state.

use pelton_ir::{BinaryOp, CompareOp, DType, Result, UnaryOp};

use super::Planner;
use crate::View;
use crate::expr::Expr;
use crate::kernel::{Map, Store};

impl Planner<'_> {
    pub(super) fn adam(
        &mut self,
        state: &[View],
        [step, grad, settings]: [&View; 3],
        decoupled: bool,
    ) -> Result<Vec<View>> {
        let [lr, beta1, beta2, eps, decay] = unpack(settings);
        let (next_step, step) = (self.allocate(DType::F32, &[])?, Expr::load(step) + 1.0);
        let wide = grad.dtype.widened();
        let (mean_rate, square_rate) = (complement(&beta1, wide), complement(&beta2, wide));
        // 1 - beta^step, from 1 - beta.
        let correction = |rate: &Expr| {
            let log_beta = rate.unary(UnaryOp::Neg).unary(UnaryOp::Log1p);
            (log_beta * step.cast(wide)).unary(UnaryOp::Expm1).unary(UnaryOp::Neg)
        };
        let decay = if decoupled { complement(&(&lr * decay), wide) } else { decay };
        let step_size = lr.cast(wide) / correction(&mean_rate);
        let spread_scale = correction(&square_rate).unary(UnaryOp::Sqrt);
        let [decay, mean_rate, beta2, square_rate, spread_scale, eps, step_size] = unpack(&self.coefficients(
            [decay, mean_rate, beta2, square_rate, spread_scale, eps, step_size],
            wide,
            vec![Store::new(&next_step, &step)],
        )?);

        let old: Vec<_> = state.iter().map(|part| Expr::load(part).widened()).collect();
        let (weight, grad) = match (&old[0], Expr::load(grad).widened()) {
            (weight, grad) if decoupled => (weight * decay, grad),
            (weight, grad) => (weight.clone(), penalized(&grad, &decay, weight)),
        };
        let mean = &old[1] + mean_rate * (&grad - &old[1]);
        let square = beta2 * &old[2] + square_rate * &grad * &grad;
        let max_square = old.get(3).map(|most| most.binary(BinaryOp::Max, &square));
        let spread = max_square.as_ref().unwrap_or(&square).unary(UnaryOp::Sqrt) / spread_scale + eps;
        let weight = weight - step_size * &mean / spread;
        let mut results = self.update(state, [weight, mean, square].into_iter().chain(max_square))?;
        results.push(next_step);
        Ok(results)
    }

    pub(super) fn sgd(&mut self, state: &[View], [grad, settings]: [&View; 2], nesterov: bool) -> Result<Vec<View>> {
        let [lr, momentum, dampening, decay] = unpack(settings);
        let wide = grad.dtype.widened();
        let table = self.once(settings, format!("coefficients in {wide}"), |planner| {
            Ok(vec![planner.coefficients([lr, momentum, complement(&dampening, wide), decay], wide, Vec::new())?])
        })?;
        let [lr, momentum, rate, decay] = unpack(&table[0]);
        let weight = Expr::load(&state[0]).widened();
        let grad = penalized(&Expr::load(grad).widened(), &decay, &weight);
        let velocity = state.get(1).map(|velocity| &momentum * Expr::load(velocity).widened() + rate * &grad);
        let direction = match &velocity {
            Some(velocity) if nesterov => grad + momentum * velocity,
            Some(velocity) => velocity.clone(),
            None => grad,
        };
        self.update(state, [weight - lr * direction].into_iter().chain(velocity))
    }

    /// Stores the numbers in a dtype, in one launch with the other stores.
    fn coefficients<const N: usize>(
        &mut self,
        numbers: [Expr; N],
        dtype: DType,
        mut stores: Vec<Store>,
    ) -> Result<View> {
        let table = self.allocate(dtype, &[N])?;
        stores.extend(numbers.iter().enumerate().map(|(index, number)| Store::new(&table.item(index), number)));
        self.map(Map::new(&[], stores));
        Ok(table)
    }

    fn update(&mut self, state: &[View], values: impl Iterator<Item = Expr>) -> Result<Vec<View>> {
        self.compute_all(state[0].dims(), &values.map(|value| value.cast(state[0].dtype)).collect::<Vec<_>>())
    }
}

fn unpack<const N: usize>(numbers: &View) -> [Expr; N] {
    std::array::from_fn(|index| Expr::element(numbers, &Expr::index(numbers.item(index).layout.offset)))
}

/// `1 - x`, rounded only afterwards.
fn complement(x: &Expr, dtype: DType) -> Expr {
    (Expr::number(1.0, x.dtype) - x).cast(dtype)
}

/// `grad + decay * weight`, except that without decay an infinite weight leaves the gradient alone.
fn penalized(grad: &Expr, decay: &Expr, weight: &Expr) -> Expr {
    (grad + decay * weight).unless(&decay.is(CompareOp::Eq, 0.0), grad)
}

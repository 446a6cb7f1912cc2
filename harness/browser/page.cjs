// Drives what `harness/tests/page.rs` has written into the folder that it is run in. Its argument is the browser's path.

const assert = require("node:assert/strict");
const { chromium } = require("playwright-core");

const HOSTILE = "</script><img src=x onerror=alert(1)>]]>&amp;";
const FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"];

/** Runs `drive` on a file, and then checks that nothing went wrong and that nothing else was asked for. */
async function visit(browser, file, drive) {
  const page = await browser.newPage({ viewport: { width: 1200, height: 900 } });
  const [faults, url] = [[], `file://${process.cwd()}/${file}`];
  page.on("console", (message) => faults.push(message.text()));
  page.on("pageerror", (error) => faults.push(error.message));
  page.on("request", (request) => request.url() === url || faults.push(request.url()));
  page.on("dialog", (dialog) => (dialog.type() === "prompt" ? dialog.accept("tax") : faults.push(dialog.message())));
  await page.goto(url);
  if (file.endsWith(".html")) await page.waitForSelector("body[data-ready]");
  await drive(page);
  assert.equal(await page.locator("img").count(), 0);
  assert.deepEqual(faults, []);
  await page.close();
}

const bar = (page, text) => page.locator("#flame div").getByText(text, { exact: true });
/** The share of the graph's width that a bar has, in percent. */
const width = async (page, text) =>
  Math.round((100 * (await bar(page, text).boundingBox()).width) / (await bar(page, "all").boundingBox()).width);
const column = (page, table) => page.locator(`table[aria-label="${table}"] td:first-child`).allTextContents();
const details = (page) => page.locator("#details").textContent();

// For five seconds `price` has three quarters of the samples and `tax` the rest. For five more the hostile name has all.
async function diagnosis(page) {
  assert.equal(await bar(page, "[receive]").count(), 1);
  await page.getByRole("button", { name: "CPU", exact: true }).click();
  assert.match(await page.locator("article h3").first().textContent(), /^30 processes wait on <\/script><img/);
  assert.ok((await page.locator("#waits title").allTextContents()).includes(HOSTILE));
  assert.ok((await column(page, "Memory of processes")).includes(HOSTILE));
  assert.deepEqual([await width(page, "shop:checkout/1"), await width(page, HOSTILE)], [50, 50]);

  await bar(page, "shop:checkout/1").click();
  assert.deepEqual([await width(page, "shop:price/1"), await bar(page, HOSTILE).count()], [75, 0]);
  await page.keyboard.press("Escape");
  for (const key of ["ArrowDown", "ArrowRight", "ArrowDown", "ArrowRight"]) await page.keyboard.press(key);
  assert.match(await details(page), /^12.5%, 1.25 s · shop:tax\/1 · shop$/);
  await page.keyboard.press("Enter");
  assert.equal(await width(page, "shop:tax/1"), 100);
  await page.keyboard.press("Escape");

  await page.keyboard.press("/");
  await page.keyboard.type("pri.e|tax");
  assert.equal(await page.locator("#matched").textContent(), "50.0% match");
  assert.equal(await page.locator("#flame .match").count(), 2);

  await page.getByLabel("Inverted").check();
  assert.equal(await bar(page, "shop:checkout/1").count(), 2);
  await page.getByLabel("Inverted").uncheck();
  await page.getByLabel("By process").check();
  assert.equal(await width(page, "cart"), 100);

  await page.locator("#timeline").scrollIntoViewIfNeeded();
  const { x, y, width: across } = await page.locator("#timeline").boundingBox();
  await page.mouse.move(x + 0.1 * across, y + 20);
  await page.mouse.down();
  await page.mouse.move(x + 0.3 * across, y + 20);
  await page.mouse.up();
  assert.deepEqual([await width(page, "shop:price/1"), await bar(page, HOSTILE).count()], [75, 0]);
  assert.deepEqual(await column(page, "Functions"), ["shop:price/1", "shop:tax/1", "shop:checkout/1"]);
  await page.getByRole("button", { name: "Total" }).first().press("Enter");
  assert.deepEqual(await column(page, "Functions"), ["shop:checkout/1", "shop:price/1", "shop:tax/1"]);
  await page.getByLabel("To, in seconds").fill("10");
  await page.getByLabel("From, in seconds").fill("6");
  await page.keyboard.press("Tab");
  assert.deepEqual(await column(page, "Functions"), [HOSTILE]);

  await page.locator('table[aria-label="Memory of processes"]').getByRole("button", { name: "Size" }).dblclick();
  assert.deepEqual(await column(page, "Memory of processes"), ["cart", HOSTILE]);
  await page.getByRole("button", { name: "Wall clock" }).click();
  assert.equal(await bar(page, "[receive]").count(), 1);

  await page.setViewportSize({ width: 360, height: 700 });
  await page.waitForFunction(() => document.documentElement.scrollWidth <= 360);
}

async function difference(page) {
  assert.equal((await column(page, "What has changed"))[0], "shop:tax/1");
  const redness = (text) => bar(page, text).evaluate((it) => getComputedStyle(it).backgroundColor.match(/\d+/g).map(Number));
  const [[red, , blue], same] = [await redness("shop:tax/1"), await redness("shop:checkout/1")];
  assert.ok(red > blue + 50 && same[0] === same[2]);
}

async function flameGraph(page) {
  const shown = () => page.locator("#bars g:not(.hidden) text").allTextContents();
  assert.deepEqual(await shown(), ["all", HOSTILE, "shop:checkout/1", "shop:price/1", "shop:tax/1"]);
  await page.setViewportSize({ width: 500, height: 300 });
  await page.waitForFunction(() => document.querySelector("#bars g:last-child text").textContent === "tax/1");
  await page.locator("#bars g:last-child").click();
  assert.deepEqual(await shown(), ["all", "shop:checkout/1", "shop:tax/1"]);
  await page.keyboard.press("Control+f");
  assert.equal(await page.locator("#search").textContent(), "Matched: 12.5%");
}

(async () => {
  const browser = await chromium.launch({ executablePath: process.argv[2], args: FLAGS });
  try {
    await visit(browser, "diagnosis.html", diagnosis);
    await visit(browser, "difference.html", difference);
    await visit(browser, "flame.svg", flameGraph);
    console.log("passed");
  } finally {
    await browser.close();
  }
})();
